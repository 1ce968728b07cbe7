"""From a device's files, or a program's arrays, to batches that fit the job's model.

sources.py lists the formats, and each of its readers returns the `Samples` of samples.py. opening.py checks
those against the model's `Spec`, and returns a `Dataset` to draw batches from.
"""

from moniqua.data.dataset import Dataset
from moniqua.data.given import Source
from moniqua.data.opening import open_data
from moniqua.data.shards import Shard, split_indices
from moniqua.data.spec import Spec

__all__ = ["Dataset", "Shard", "Source", "Spec", "open_data", "split_indices"]
