"""The fleet's record and its best model, as a state folder keeps them."""

import json
from hashlib import sha256

import numpy as np

from moniqua._util.files import write_atomically
from moniqua.errors import MoniquaError
from moniqua.gossip.scoring.models import Best, Model
from moniqua.store.checkpoints import read_checked, write_checked
from moniqua.store.folder import StateFolder
from moniqua.v1.record_pb2 import Entry, StoredRecord

FORMAT = 1
_CHECKSUM_BYTES = 32


def save_record(state: StateFolder, stored: StoredRecord) -> None:
    """The file is a SHA-256 of the message, and then the message."""
    data = StoredRecord(format=FORMAT).SerializeToString() + stored.SerializeToString()
    write_atomically(state.record, sha256(data).digest() + data)


def load_record(state: StateFolder, job: str) -> StoredRecord | None:
    """None if the file is missing or damaged, or is another job's. Any neighbour then supplies the record."""
    try:
        content = state.record.read_bytes()
    except OSError:
        return None
    if sha256(data := content[_CHECKSUM_BYTES:]).digest() != content[:_CHECKSUM_BYTES]:
        return None
    stored = StoredRecord.FromString(data)
    if stored.format > FORMAT:
        raise MoniquaError(f"A newer release of Moniqua wrote {state.record}. Upgrade this one.")
    return stored if stored.job == job else None


def save_best(state: StateFolder, job: str, best: Best) -> None:
    """The record's entry goes with the weights, so that a power cut cannot leave one without the other."""
    model, entry = best.model, np.frombuffer(best.entry.SerializeToString(), np.uint8)
    facts = {"job": job, "lattice_step": model.lattice_step, "approximate": model.approximate}
    write_checked(state.best, json.dumps(facts), {"weights": model.values, "entry": entry})


def load_best(state: StateFolder, job: str) -> Best | None:
    if not (found := read_checked(state.best)) or (facts := json.loads(found[1]))["job"] != job:
        return None
    entry, values = Entry.FromString(found[2]["entry"].tobytes()), found[2]["weights"]
    return Best(Model(entry.model.digest, values, facts["lattice_step"], facts["approximate"]), entry)
