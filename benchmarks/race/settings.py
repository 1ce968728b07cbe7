"""Every contender's settings for every case. docs/benchmarks.md says how they were chosen."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from benchmarks.race.cases import CASES, HEADLINE, SLOW_NODE
from benchmarks.race.runs import MONIQUA
from benchmarks.rivals.orders import WIRES, Recipe

# Moniqua: [training] keys only. `steps` is the fleet's total.
_SORTED: dict[str, object] = {
    "steps": 624,
    "learning_rate": 0.2,
    "momentum": 0.85,
    "clip_norm": 1,
    "warmup": 0.1,
}
OURS: dict[str, dict[str, object]] = {
    HEADLINE: _SORTED,
    "16-nodes": {"steps": 1728, "learning_rate": 0.25, "momentum": 0.8, "clip_norm": 1, "warmup": 0.1},
    "even": {"steps": 1920, "learning_rate": 0.15, "clip_norm": 1},
    **dict.fromkeys(("100mbit", "unshaped", "1mbit", "50ms"), _SORTED),
}
OURS[SLOW_NODE] = OURS[HEADLINE]

POWER_SGD = {wire: f"powersgd-{wire}" for wire in WIRES}

# Rivals: `steps` are each node's own. These average gradients at every step ...
_POWER = Recipe(steps=135, learning_rate=0.2, momentum=0.85, rank=2)
# ... and these average weights in rounds. The dearer a round is, the fewer pay.
_ONE_ROUND = Recipe(1100, 0.1, clip_norm=2, period=1100)
_TWO_ROUNDS = Recipe(600, 0.1, clip_norm=2, warmup=0.05, period=300, outer_rate=1.15, outer_momentum=0.1)
# On sorted data rounds fell short of the goal at every setting tried.
_SKEWED = Recipe(200, 0.05, momentum=0.5, warmup=0.03, period=20, outer_rate=2, outer_momentum=0.5)
_SKEWED_FAST = replace(_SKEWED, steps=600, period=10)


def _power_sgd(**changes: Any) -> dict[str, Recipe]:
    return {name: replace(_POWER, wire=wire, **changes) for wire, name in POWER_SGD.items()}


RIVALS: dict[str, dict[str, Recipe]] = {
    HEADLINE: {
        **_power_sgd(),
        "hivemind": replace(_SKEWED, wire="uint8"),
        "local-sgd": replace(_SKEWED, steps=160),
        "flower": replace(_SKEWED, steps=40),
    },
    "16-nodes": _power_sgd(steps=86, learning_rate=0.3, momentum=0.8),
    "even": {
        **_power_sgd(steps=325, momentum=0.8),
        "hivemind": replace(_TWO_ROUNDS, steps=660, period=330, wire="uint8"),
        "hivemind-once": replace(_ONE_ROUND, wire="uint8"),
        "local-sgd": _TWO_ROUNDS,
        "flower": _ONE_ROUND,
    },
    "100mbit": {
        **_power_sgd(steps=110, rank=4),
        "hivemind": replace(_SKEWED_FAST, steps=400),
        "local-sgd": _SKEWED_FAST,
        "flower": replace(_SKEWED, steps=300),
    },
    "unshaped": {"ddp": replace(_POWER, steps=100, rank=0, wire="float32")},
    SLOW_NODE: {},
    "1mbit": {
        **_power_sgd(),
        "hivemind": replace(_SKEWED, steps=160, wire="uint8"),
        "local-sgd": replace(_SKEWED, steps=80),
        "flower": replace(_SKEWED, steps=20, outer_rate=1),
    },
    "50ms": _power_sgd(steps=110, rank=4),
}

# The rivals that can be the quickest or the leanest, and so must run before a target is judged.
FRONT_RUNNERS: dict[str, tuple[str, ...]] = {
    **{case: (*POWER_SGD.values(),) for case in (HEADLINE, "16-nodes", "100mbit", "1mbit", "50ms")},
    "even": ("hivemind", "hivemind-once", *POWER_SGD.values()),
    "unshaped": ("ddp",),
}


def wanted_rivals(case: str, trial: Mapping[str, float] | None) -> list[str]:
    """The front-runners, less the wire types that the trial ruled out. `trial` holds seconds a step."""
    if not trial:
        return list(FRONT_RUNNERS[case])
    wires = {min(trial, key=trial.get)}
    if CASES[case].bytes_share:
        wires.add(min(trial, key=lambda wire: (WIRES[wire], trial[wire])))
    beaten = {name for wire, name in POWER_SGD.items() if wire not in wires}
    return [name for name in FRONT_RUNNERS[case] if name not in beaten]


def contenders(case: str) -> list[str]:
    return [MONIQUA, *RIVALS[case]]


def settings_for(case: str, contender: str) -> dict[str, Any]:
    if contender == MONIQUA:
        return {f"training.{key}": value for key, value in OURS[case].items()}
    return asdict(RIVALS[case][contender])
