"""What the race tells a rival's nodes, and the files in which they answer. Both sides import this."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

BATCH_SIZE = 64
WIRES = {"float32": 4, "float16": 2, "bfloat16": 2}  # PowerSGD's wire types, and their bytes a value


@dataclass(frozen=True)
class Recipe:
    """A rival's settings for one case. Every rival trains by SGD with Nesterov momentum and linear decay."""

    steps: int  # of each node
    learning_rate: float
    momentum: float = 0.8
    clip_norm: float = 1.0
    warmup: float = 0.1  # share of the steps
    wire: str = "float16"  # the type of the values sent
    period: int = 1  # steps between rounds of averaging
    outer_rate: float = 1.0  # a round's mean move is scaled by this ...
    outer_momentum: float = 0.0  # ... and carries this much of the round before
    rank: int = 0  # of PowerSGD; 0 sends whole gradients


class Snapshot(NamedTuple):
    """The fleet's model at one moment, as flat float32."""

    time: float  # Unix
    saving_seconds: float  # spent on the snapshots before it, which the race does not count
    steps: int
    path: Path


@dataclass(frozen=True)
class Orders:
    folder: Path
    addresses: list[str]  # of the nodes, then of the server if there is one
    nodes: int
    seed: int
    recipe: Recipe

    def save(self) -> None:
        fields = asdict(self)
        del fields["folder"]
        (self.folder / "orders.json").write_text(json.dumps(fields))

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields = json.loads((folder / "orders.json").read_text())
        return cls(folder, recipe=Recipe(**fields.pop("recipe")), **fields)

    @property
    def model(self) -> Path:
        """Arrays `offset` and `factor`, which scale the input, and the first weights: `arr_0`, `arr_1` ..."""
        return self.folder / "model.npz"

    def shard(self, node: int) -> Path:
        return self.folder / f"shard-{node}.npz"

    def started(self, node: int) -> Path:
        """Holds the Unix time of the node's first step."""
        return self.folder / f"started-{node}"

    @property
    def trial(self) -> Path:
        """Holds the seconds that a step took with each wire type, as JSON."""
        return self.folder / "trial.json"

    def snapshot(self, time: float, saving_seconds: float, steps: int) -> Path:
        return self.folder / f"{time:.3f}_{saving_seconds:.3f}_{steps}.weights"

    def snapshots(self) -> list[Snapshot]:
        names = ((*path.stem.split("_"), path) for path in self.folder.glob("*.weights"))
        return sorted(
            Snapshot(float(at), float(saving), int(steps), path) for at, saving, steps, path in names
        )
