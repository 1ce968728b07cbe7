"""The comparisons: a covering sample of models, splits, fleet sizes and optimizers."""

from dataclasses import dataclass

from benchmarks.race.runs import Course

SORTED, DIRICHLET = "sorted", "dirichlet:0.1"


@dataclass(frozen=True)
class Row:
    model: str
    split: str
    nodes: int
    optimizer: str
    steps: int  # of all nodes together
    rate: str | None = None
    allowance: float = 1.5  # the points of accuracy by which the fleet may trail one machine

    @property
    def course(self) -> Course:
        return Course(self.split, self.rate, self.nodes, self.model)


# Every model comes once before any comes again, so a run that is cut short still covers them all.
ROWS = {
    "long": Row("mlp:1024,1024", SORTED, 4, "sgd", 6000, "10mbit", allowance=0.5),
    "mlp-sorted": Row("mlp", SORTED, 10, "adamw", 6000),
    "cnn-dirichlet": Row("cnn", DIRICHLET, 4, "adamw", 3000),
    "gru-sorted": Row("gru", SORTED, 4, "adamw", 4000),
    "resnet20-sorted": Row("resnet20", SORTED, 4, "sgd", 1200),
    "resnet18-sorted": Row("resnet18", SORTED, 4, "sgd", 480),
    "mlp-dirichlet": Row("mlp", DIRICHLET, 4, "sgd", 6000),
    "cnn-sorted": Row("cnn", SORTED, 10, "sgd", 4000),
    "gru-dirichlet": Row("gru", DIRICHLET, 10, "sgd", 4000),
    "resnet20-dirichlet": Row("resnet20", DIRICHLET, 10, "adamw", 1500),
    "resnet18-dirichlet": Row("resnet18", DIRICHLET, 4, "adamw", 480),
}
