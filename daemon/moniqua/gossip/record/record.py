"""All that a fleet must agree on, as one small record that merges the same in any order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any, TypeAlias

from moniqua.errors import PeerError
from moniqua.gossip.membership.roster import MAX_NODES, MAX_STEPS
from moniqua.gossip.record.limits import MAX_VERSION, check_entry
from moniqua.v1.record_pb2 import Entry

Kind: TypeAlias = Entry.Kind.ValueType
Place = tuple[Kind, int]

COMMANDS = Entry.STEPS, Entry.ADDED, Entry.CUT, Entry.START, Entry.FINISH, Entry.PAUSE
# The rest of the record is not stored: scores can be taken again, and BEST is stored with its weights.
DURABLE = *COMMANDS, Entry.MEMBER, Entry.FORGOTTEN, Entry.REPLACED, Entry.EXCLUDED, Entry.LATEST


class Record:
    """Owns one node's copy. It holds the highest entry for each kind and key, and never drops one.

    Commands change the record, and nodes act on what it holds. So a node that was off or cut off obeys as
    soon as it meets another, and nodes that have heard the same entries agree, whatever their order.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries: dict[Kind, dict[int, Entry]] = {kind: {} for kind in Entry.Kind.values()}
        self._bytes: dict[Place, bytes] = {}
        self._changed: dict[Place, None] = {}
        self._revisions = Counter[Kind]()
        self.digest = 0
        self.uncut = 0  # This is the job's length before any `finish`.
        self.total, self.start = 1, 0
        for entry in entries:
            self.merge(entry)

    def of(self, kind: Kind) -> Mapping[int, Entry]:
        return self._entries[kind]

    def get(self, kind: Kind, key: int = 0) -> Entry | None:
        return self._entries[kind].get(key)

    def version(self, kind: Kind, key: int = 0) -> int:
        entry = self._entries[kind].get(key)
        return entry.version if entry else 0

    def revision(self, *kinds: Kind) -> int:
        """It rises whenever an entry of these kinds changes."""
        return sum(self._revisions[kind] for kind in kinds)

    def entries(self, kinds: Iterable[Kind]) -> Iterator[Entry]:
        return (entry for kind in kinds for entry in self._entries[kind].values())

    def merge(self, entry: Entry) -> bool:
        """Returns whether the record now holds this very entry."""
        place, data = (entry.kind, entry.key), entry.SerializeToString(deterministic=True)
        if (old := self._bytes.get(place, b"")) == data:
            return True
        check_entry(entry, len(data))
        if old and (entry.version, data) < (self.version(*place), old):
            return False
        if not old and len(self._entries[entry.kind]) >= MAX_NODES:
            raise PeerError(f"took the fleet's record past {MAX_NODES:,} entries of one kind")
        # A copy lets go of the frame that the entry came in.
        self._entries[entry.kind][entry.key], self._bytes[place] = Entry.FromString(data), data
        self.digest ^= _hash(data) ^ (_hash(old) if old else 0)
        self._changed[place] = None
        self._revisions[entry.kind] += 1
        if entry.kind in COMMANDS:
            added = sum(each.version for each in self._entries[Entry.ADDED].values())
            self.uncut = min(self.version(Entry.STEPS) + added, MAX_VERSION)
            self.total = min(max(self.uncut - self.version(Entry.CUT), 1), MAX_STEPS)
            self.start = min(self.version(Entry.START), self.total)
        return True

    def write(self, kind: Kind, key: int = 0, version: int | None = None, **value: Any) -> None:
        """Without a `version`, the entry replaces the one that this node knows."""
        version = self.version(kind, key) + 1 if version is None else version
        if version > 0:
            self.merge(Entry(kind=kind, key=key, version=min(version, MAX_VERSION), **value))

    def take_changes(self) -> dict[Place, None]:
        changed, self._changed = self._changed, {}
        return changed

    @property
    def paused(self) -> bool:
        return bool(self.version(Entry.PAUSE) % 2)

    @property
    def overruled(self) -> bool:
        """Whether the user has said to finish. A later extension takes that back."""
        return self.version(Entry.FINISH) >= self.uncut > 0

    def pause(self, paused: bool) -> None:
        """Of a pause and a resume that are given at the same time, the pause wins."""
        self.write(Entry.PAUSE, version=self.version(Entry.PAUSE) // 2 * 2 + 2 + paused)

    def reach(self, total: int, start: int = 0) -> None:
        """Make the job at least this long. If several nodes do so at once, the longest counts."""
        if (more := total + self.version(Entry.CUT) - self.uncut) > 0:
            self.write(Entry.STEPS, version=self.version(Entry.STEPS) + more)
        self.write(Entry.START, version=start)

    def add(self, steps: int, start: int, key: int) -> None:
        """Extend the job. If several nodes do so at once, under different keys, all count."""
        self.reach(start, start)  # The fleet may have gone a few steps past the end.
        if len(self._entries[Entry.ADDED]) < MAX_NODES // 10:
            self.write(Entry.ADDED, key, steps)
        else:  # Each greeting lists the extensions, so their number is bounded.
            self.reach(self.total + steps)

    def finish_at(self, total: int) -> None:
        self.write(Entry.FINISH, version=self.uncut)
        self.write(Entry.CUT, version=self.uncut - total)


def _hash(data: bytes) -> int:
    return int.from_bytes(sha256(data).digest()[:8])
