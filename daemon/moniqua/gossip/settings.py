"""The [gossip] table of job.toml."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moniqua._util.section import Section
from moniqua.codec.scheme import GAIN, Scheme

MAX_RANK = 32
Auto = Literal["auto"]
Length = Annotated[float, Field(ge=1e-12, le=1e12)]  # in the weights' units, well inside float32's range


class GossipSettings(Section):
    min_nodes: int = Field(2, ge=1, description="Training starts when this many nodes with data have met.")
    algorithm: Literal["ad-psgd", "d-psgd", "d2"] = Field(
        "ad-psgd",
        description='With "ad-psgd", nodes average while they train. "d-psgd" and "d2" run in '
        "lockstep, and repeat exactly from the seed.",
    )
    group: Literal["auto", 2] = Field(
        "auto", description='How many nodes average at once: "auto" for all that can, or 2 for pairs only.'
    )
    codec: Literal["moniqua", "float32", "naive"] = Field(
        "moniqua", description='"moniqua", or a baseline: "float32" is uncompressed, and "naive" only rounds.'
    )
    bits: Auto | Annotated[int, Field(ge=1, le=8)] = Field(
        "auto", description='Bits a value: "auto" or 1 to 8.'
    )
    rank: Auto | Annotated[int, Field(ge=0, le=MAX_RANK)] = Field(
        "auto", description=f'Rank of passes: "auto", 1 to {MAX_RANK}, or 0 for sweeps only.'
    )
    every: Auto | Annotated[int, Field(ge=1, le=1 << 32)] = Field(
        "auto", description='A node\'s steps between exchanges: "auto" or a number.'
    )
    topology: Literal["random", "ring", "static"] = Field(
        "random",
        description='Whom a node links to: "random", "ring", or "static" for its listed peers only. '
        'In lockstep, "random" is a ring.',
    )
    theta: Auto | Length = Field(
        "auto", description='The bound on a weight\'s gap between neighbours: "auto" measures it.'
    )
    rotate: bool = Field(True, description="false, with a number for theta, is the paper's own codec.")
    gamma: Auto | Annotated[float, Field(gt=0, le=1)] = Field(
        "auto", description='The slack: how much of each move is made. "auto" goes by the bits.'
    )
    naive_step: Length = Field(0.001, description='The "naive" codec rounds to multiples of this.')

    @property
    def lockstep(self) -> bool:
        return self.algorithm != "ad-psgd"

    @property
    def repeatable(self) -> bool:
        """Whether the job promises the same bits in every run, so that nothing may depend on chance."""
        return self.lockstep

    @property
    def long_paths(self) -> bool:
        """Whether news may have to cross every node in turn."""
        return self.lockstep

    @property
    def graph(self) -> str:
        return "ring" if self.lockstep and self.topology == "random" else self.topology

    @property
    def passes(self) -> bool:
        return self.rank != 0 and not self._sweeps_only

    @property
    def groups(self) -> bool:
        return self.passes and self.group == "auto"

    @property
    def scheme(self) -> Scheme:
        return Scheme(
            rotate=self.rotate,
            theta=self.theta if self.codec == "moniqua" and self.theta != "auto" else None,
            gamma=None if self.gamma == "auto" else self.gamma,
            naive_step=self.naive_step if self.codec == "naive" else None,
        )

    @property
    def _sweeps_only(self) -> bool:
        return self.lockstep or self.scheme.theta is not None or self.codec == "naive"

    @model_validator(mode="after")
    def _refuse_what_cannot_work(self) -> Self:
        if self._sweeps_only and self.rank not in ("auto", 0):
            raise ValueError(
                'passes need "ad-psgd" and a measured range, as projections have no fixed scale. '
                'Set gossip.rank to "auto"'
            )
        if self.algorithm == "d2" and self.codec == "naive":
            raise ValueError(
                '"d2" drifts without limit under "naive", whose moves do not cancel between neighbours. '
                'Use "d-psgd", or another codec'
            )
        if self.codec != "moniqua":
            return self
        if not self.rotate and self.theta == "auto":
            raise ValueError(
                "without rotation a few probes cannot measure the gap, and outliers never agree. "
                "Give gossip.theta a number, or leave gossip.rotate true"
            )
        if self.algorithm == "d2" and self.bits == 1:
            raise ValueError(
                '"d2" diverges at 1 bit, as its correction piles up the rounding noise. '
                'Use 2 bits or more, or "d-psgd"'
            )
        if self.gamma != "auto" and self.bits != "auto":
            # Past twice the gain, a pair's gap grows. D2's correction makes less than that too much.
            most = GAIN[self.bits] * (1.25 if self.algorithm == "d2" and self.theta == "auto" else 2)
            if self.gamma > most:
                raise ValueError(
                    f"with bits = {self.bits}, a gamma over {most:.2g} adds more noise than it removes gap, "
                    'so the models can diverge. Lower gossip.gamma, or set it to "auto"'
                )
        return self
