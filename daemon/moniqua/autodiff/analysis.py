"""Decides which of a model's tensors train, and finds what stands in the way."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from moniqua._util.arrays import Array
from moniqua.autodiff.lean import array_of
from moniqua.autodiff.node import Node, needed
from moniqua.autodiff.provenance import HOW_TO_EXPORT, Provenance, is_invented, module_of, traced_in_training
from moniqua.autodiff.rebatch import recorded_batch
from moniqua.autodiff.repair import repaired
from moniqua.autodiff.roles import Role, Roles
from moniqua.autodiff.standard import data_inputs
from moniqua.autodiff.table import FLOATS, downstream, is_differentiable, results, sources, upstream
from moniqua.autodiff.untouched import untouched_layers
from moniqua.errors import MoniquaError

_FIXED = (Role.CONSTANT, Role.LIKELY_CONSTANT)
_SHOWN = 5  # A message names this many layers.


class Blocker(NamedTuple):
    """An operator without a gradient, between a trained tensor and the output."""

    op: str
    node: str

    def __str__(self) -> str:
        return f"{self.op} `{self.node}`"


@dataclass(frozen=True)
class Parameters:
    """A model's float tensors, sorted by what training does with them."""

    trained: dict[str, Array]
    statistics: dict[str, Array]  # the running means and variances of the BatchNorms that train
    frozen: list[str]
    constants: list[str]  # float initializers that are not weights
    blockers: list[Blocker]
    notes: list[str]
    untouched: list[str]  # the layers whose weights neither train nor were frozen

    def require_trainable(self) -> None:
        if self.blockers:
            raise MoniquaError(
                f"No gradient passes through {', '.join(map(str, self.blockers))}. Freeze the weights "
                "that come before with `training.freeze`, or export the model without these operators."
            )
        if not self.trained:
            fix = "Export it with float32 weights."
            if self.frozen:
                fix = "Freeze less in `training.freeze`, or name more in `training.train`."
            elif self.untouched:
                fix = f"No gradient reaches those of {_some(self.untouched)}. Give a float32 neural network."
            raise MoniquaError(f"The model has no weights to train. {fix}")


def parameters(model: ModelProto, freeze: Sequence[str] = (), train: Sequence[str] = ()) -> Parameters:
    """What would train: the weights that match `train`, or else all, less those that match `freeze`.

    A pattern is a glob on names, or a dotted prefix of them.
    """
    return analyse(repaired(model), freeze, train)


def analyse(model: ModelProto, freeze: Sequence[str], train: Sequence[str]) -> Parameters:
    """Like `parameters`, for a model that is already repaired."""
    graph, origin = model.graph, Provenance(model.graph)
    nodes = needed([Node(proto) for proto in graph.node], [graph.output[0].name])
    reaching = upstream(nodes, graph.output[0].name)
    arrays = {t.name: array_of(t) for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    roles = Roles(nodes, arrays, {value.name for value in data_inputs(graph)}, origin)
    role = {name: roles.of(name) if name in reaching else Role.CONSTANT for name in arrays}
    role |= {name: Role.WEIGHT for name in train if name in arrays.keys() & reaching and role[name] in _FIXED}
    weights = [name for name in arrays if role[name] in (Role.WEIGHT, Role.LIKELY_WEIGHT)]
    running = [name for name in arrays if role[name] is Role.STATISTIC]
    aliases = {name: _aliases(name, roles, origin) for name in weights + running}
    frozen = _matching(aliases, freeze, "freeze")
    if train:
        frozen |= set(weights) - _matching(aliases, train, "train")
    trained = {name: arrays[name] for name in weights if name not in frozen}
    statistics = {
        name: arrays[name]
        for node in nodes
        if node.op == "BatchNormalization" and set(node.inputs[3:]) <= set(running)
        if frozen.isdisjoint(node.inputs) and not origin.buffers.issuperset(node.inputs[1:])
        for name in node.inputs[3:]
    }
    varying = downstream(nodes, set(trained))
    blockers = [
        Blocker(node.op, node.label)
        for node in nodes
        if not varying.isdisjoint(sources(node)) and not reaching.isdisjoint(results(node))
        if not is_differentiable(node.op)
    ]
    untouched = list(untouched_layers(graph, {*weights, *running}))
    notes = list(_notes(model, nodes, origin, {name: role[name] for name in arrays if name not in frozen}))
    if untouched and trained:
        notes.append(
            f"The weights of {_some(untouched)} stay fixed. Only float32 weights train, and only if they are "
            "no fixed buffer and the first output's gradient reaches them."
        )
    return Parameters(
        trained,
        statistics,
        [name for name in weights + running if name not in trained and name not in statistics],
        [name for name in arrays if role[name] in _FIXED],
        blockers,
        notes,
        untouched,
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else "")


def _aliases(name: str, roles: Roles, origin: Provenance) -> list[str]:
    """A tensor's name and, where the exporter invented that, what PyTorch called it."""
    if not is_invented(name):
        return [name]
    uses = list(roles.meetings(name))
    traced = [origin.tensor(node, index) for node, index in uses]
    return [
        name,
        *filter(None, traced),
        *(f"{module_of(node)}.weight" for node, _ in uses if module_of(node)),
    ]


def _matching(aliases: Mapping[str, Sequence[str]], patterns: Sequence[str], setting: str) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        globs = (pattern, f"{pattern}.*", f"{pattern}/*")
        found = {name for name in aliases if any(fnmatchcase(a, g) for a in aliases[name] for g in globs)}
        if not found:
            known = [names[-1] for names in aliases.values()]
            examples = ", ".join(f"`{name}`" for name in get_close_matches(pattern, known, 3, 0))
            raise MoniquaError(
                f"The pattern `{pattern}` in `training.{setting}` matches no weights. "
                f"The nearest names are {examples or 'none'}; `moniqua check` lists them all."
            )
        matched |= found
    return matched


def _notes(
    model: ModelProto, nodes: Sequence[Node], origin: Provenance, role: Mapping[str, Role]
) -> Iterator[str]:
    ops = Counter(node.op for node in nodes)
    norms = sum(name.endswith("running_mean") for name in origin.buffers)
    if any(name.startswith("onnx::Conv_") for name in role) or norms > ops["BatchNormalization"]:
        yield (
            "The exporter folded BatchNorm into the layers before it. They train without normalization, "
            f"which suits fine-tuning at a low rate only. To keep BatchNorm, {HOW_TO_EXPORT}."
        )
    if model.producer_name == "pytorch" and not ops["Dropout"] and not any(map(traced_in_training, nodes)):
        yield f"The file holds no Dropout. If the PyTorch model has any, {HOW_TO_EXPORT}."
    if model.producer_name == "tf2onnx":
        yield "Keras exports no Dropout, and a trained BatchNorm as a plain product. Neither acts here."
    if random := [op for op in ops if op.startswith(("Random", "Bernoulli", "Multinomial"))]:
        yield f"The model draws random numbers ({', '.join(random)}), and will go on doing so when exported."
    if batch := recorded_batch(model):
        yield f"The file fixes the batch size at {batch}. Training lifts that; an export keeps it."
    if len(model.graph.output) > 1:
        yield f"The loss is taken on the first output, `{model.graph.output[0].name}`."
    if any(tensor.data_type in FLOATS[1:] and len(tensor.dims) > 1 for tensor in model.graph.initializer):
        yield "Some weights are not float32, and do not train. Export the model in float32 to train them."
    guesses = {
        Role.LIKELY_WEIGHT: "They will train; name any that is a fixed buffer in `training.freeze`.",
        Role.LIKELY_CONSTANT: "They stay fixed. To train one, set `training.train` to `*` and its name.",
    }
    for guess, advice in guesses.items():
        if names := ", ".join(f"`{name}`" for name in role if role[name] is guess):
            yield f"The file does not say whether these tensors are weights: {names}. {advice}"
