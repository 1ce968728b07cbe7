"""Opens data for a job. Every check is made here, so that bad data fails before training starts."""

import numpy as np

from moniqua._util.arrays import Array, Batch
from moniqua.data.dataset import Dataset, Indexed
from moniqua.data.given import Batches, Source
from moniqua.data.inputs import Feed, pair_inputs
from moniqua.data.samples import Samples
from moniqua.data.shards import Shard, split_indices
from moniqua.data.sources import read_samples
from moniqua.data.spec import Spec
from moniqua.data.statistics import draw_inputs, unit_warnings
from moniqua.data.stream import Stream
from moniqua.data.targets import Targets
from moniqua.errors import MoniquaError

_UNIT_CHECK_VALUES = 100_000  # enough input values to tell their unit


def open_data(source: Source, spec: Spec, shard: Shard | None = None, seed: int = 0) -> Dataset:
    if not isinstance(source, Batches):
        return fit(read_samples(source, spec), spec, shard, seed)
    if shard:
        raise MoniquaError("A batch source cannot be sharded. Have it give only this device's part.")
    return Stream(source, spec)


def fit(samples: Samples, spec: Spec, shard: Shard | None = None, seed: int = 0) -> Indexed:
    arrays = {wanted.name: (wanted, array) for wanted, array in pair_inputs(samples, spec)}
    feeds = {name: Feed(wanted, array, samples, spec.data) for name, (wanted, array) in arrays.items()}
    targets = Targets(samples, spec)
    keys = targets.keys()
    rows = np.arange(len(samples))
    if shard:
        rows = split_indices(keys, shard.parts, shard.split, seed)[shard.index]
    labels = targets.keep(rows)
    kept = {name: array.keep(rows) for name, (_, array) in arrays.items()}
    for name, feed in feeds.items():
        feed.check(kept[name], rows)
    broken = getattr(next(iter(kept.values())), "broken", None)  # only image files can fail one by one

    def read(chosen: Array) -> Batch:
        values = {name: array[chosen] for name, array in kept.items()}
        if broken is not None and (bad := broken[chosen]).any():
            chosen, values = chosen[~bad], {name: array[~bad] for name, array in values.items()}
        return Batch({name: feeds[name](array) for name, array in values.items()}, labels(chosen))

    warnings = samples.warnings  # one shared list, since the reader of photos adds to it later
    dataset = Indexed(read, labels, np.arange(len(rows)), keys[rows], warnings)
    if spec.data.magnitude:
        warnings += unit_warnings(draw_inputs([dataset], seed, _UNIT_CHECK_VALUES), spec, samples.origin)
    return dataset
