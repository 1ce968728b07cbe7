"""Status and progress for people: live on a terminal, and plain lines anywhere else."""

import shutil
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from moniqua._util.text import duration, plain, some_of
from moniqua.api import overview
from moniqua.status import BUSY_STATES, NodeStatus, PeerStatus, step_of_total

_BAR = 20  # characters
_SHORTEST_NAME = 12  # characters that a name keeps, however narrow the screen
_PLAIN_SECONDS = 5.0  # between progress lines in a log, at first
_DROPPED_FIRST = ("EXCHANGES", "PEERS", "ADDRESS", "RECEIVED")  # the columns that a narrow screen loses


@dataclass(frozen=True)
class Room:
    """The space that the output must fit in, in characters and lines."""

    width: int = sys.maxsize
    height: int = sys.maxsize

    @classmethod
    def of_screen(cls) -> "Room":
        width, height = shutil.get_terminal_size()
        return cls(width, height - 1)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _size(count: int) -> str:
    return decimal(count) if count >= 1000 else f"{count} B"


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    if seconds < 100:
        return f"{seconds:.1f} s ago" if seconds < 9.95 else f"{seconds:.0f} s ago"
    return f"{seconds / 60:.0f} min ago" if seconds < 5970 else f"{seconds / 3600:.0f} h ago"


def _position(node: NodeStatus) -> str:
    if not node.total_steps:
        return f"{node.state}, getting its job ready"
    parts = ["holding" if node.holding else node.state, step_of_total(node)]
    if node.seconds_left is not None and not node.holding:
        parts.append(f"{timedelta(seconds=round(min(max(node.seconds_left, 0), 1e9)))} left")
    return ", ".join(parts)


def _figures(node: NodeStatus) -> str:
    parts = [] if node.loss is None else [f"loss {node.loss:.3g}"]
    if node.accuracy is not None:
        parts.append(f"held-out accuracy {node.accuracy:.1%}")
    return ", ".join([*parts, f"{_size(node.bytes_sent)} sent", f"{_size(node.bytes_received)} received"])


def _about_fleet(node: NodeStatus) -> list[str]:
    """The fleet's score, whose data is missing, and what to do once the job is done."""
    lines = []
    if score := node.score:
        accuracy = "" if score.accuracy is None else f"accuracy {score.accuracy:.1%}, "
        line = f"Fleet's score: {accuracy}loss {score.loss:.3g} on {score.samples:,} held-out samples"
        known = [
            (share, name)
            for share, name in zip(score.recall, score.classes, strict=True)
            if share is not None
        ]
        weakest = f"; weakest class {min(known)[1]} at {min(known)[0]:.0%}" if len(known) > 1 else ""
        lines.append(f"{line}, at step {score.step:,}{weakest}.")
    missing = [one for one in node.members if one.name in node.missing and one.seconds_absent is not None]
    if missing and node.state != "done":
        missing.sort(key=lambda member: (not member.needed, member.name))
        each = [f"{one.name} ({one.state} for {duration(one.seconds_absent or 0)})" for one in missing]
        lines.append(f"Missing: {some_of(each)}.")
    if node.state == "done":
        lines.append("Next: moniqua export -o trained.onnx")
    return lines


def _bar(node: NodeStatus) -> str:
    filled = min(_BAR * node.fleet_steps // max(node.total_steps, 1), _BAR)
    return f"[{'#' * filled}{'.' * (_BAR - filled)}] {_position(node)}"


def summary(node: NodeStatus) -> str:
    """One line, with the first warning."""
    return plain(". ".join([_position(node), *node.warnings[:1]]))


def _peer_row(peer: PeerStatus) -> dict[str, str]:
    return {
        "PEER": peer.name,
        "ADDRESS": peer.address,
        "STATE": peer.state,
        "EXCHANGES": f"{peer.exchanges:,}",
        "LAST": _ago(peer.seconds_since_exchange),
        "SENT": _size(peer.bytes_sent),
        "RECEIVED": _size(peer.bytes_received),
        "GAP": _number(peer.gap, ".1%"),
    }


def _node_row(node: NodeStatus) -> dict[str, str]:
    return {
        "NODE": node.name,
        "ADDRESS": node.address,
        "STATE": node.state,
        "STEPS": f"{node.steps:,}",
        "LOSS": _number(node.loss, ".3g"),
        "ACCURACY": _number(node.accuracy, ".1%"),
        "PEERS": str(sum(peer.alive for peer in node.peers)),
        "SENT": _size(node.bytes_sent),
        "GAP": _number(node.gap, ".1%"),
    }


def _shorten(name: str, width: int) -> str:
    """Cut out the middle, since a fleet's names tend to differ at the end."""
    if cell_len(name) <= width:
        return name
    end = set_cell_size(name[::-1], width // 2)[::-1]
    return f"{set_cell_size(name, width - width // 2 - 1)}~{end}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int = sys.maxsize) -> list[str]:
    """The first column holds names, which are shortened to fit `width`. Figures line up on the right."""
    lines = [[*map(plain, row)] for row in (header, *rows)]
    widths = {at: max(cell_len(line[at]) for line in lines) for at in range(len(header))}

    def name_room() -> int:
        return width - sum(size + 2 for at, size in widths.items() if at)

    for title in _DROPPED_FIRST:
        if title in header and name_room() < min(widths[0], 2 * _SHORTEST_NAME):
            del widths[header.index(title)]
    widths[0] = min(widths[0], max(name_room(), _SHORTEST_NAME))

    def cell(at: int, text: str) -> str:
        text = _shorten(text, widths[at])
        padding = " " * (widths[at] - cell_len(text))
        return text + padding if not at or header[at] in ("ADDRESS", "STATE") else padding + text

    return ["  ".join(cell(at, line[at]) for at in widths).rstrip() for line in lines]


def _page(head: list[str], rows: list[dict[str, str]], warnings: list[str], room: Room) -> list[str]:
    """On a short screen the table gives way to the warnings."""

    def wrap(texts: list[str]) -> list[str]:
        wrapper = textwrap.TextWrapper(room.width, subsequent_indent="  ", break_on_hyphens=False)
        return [line for text in texts for line in wrapper.wrap(plain(text))]

    head, foot = wrap(head), ["", *wrap(warnings)] if warnings else []
    cells = [[row.get(title, "-") for title in rows[0]] for row in rows]
    body = ["", *table([*rows[0]], cells, room.width)] if rows else []
    if len(body) > (space := max(room.height - len(head) - len(foot), 7)):
        body[space - 1 :] = [f"and {len(body) - space + 1} more, which `moniqua status` lists in full"]
    return [*head, *body, *foot]


def node_lines(node: NodeStatus, room: Room | None = None) -> list[str]:
    title = f"{node.name} at {node.address}"
    if node.samples:
        title += f": {node.steps:,} steps on {node.samples:,} samples, {node.provider}"
    elif node.total_steps:
        title += ": no data, so it only mixes"
    if node.transfer_share is not None:
        title += f" ({node.transfer_share:.0%} of a step is transfers)"
    peers = [_peer_row(peer) for peer in sorted(node.peers, key=overview.by_name)]
    warnings = [f"Warning: {warning}" for warning in node.warnings]
    return _page(
        [title, _bar(node), _figures(node), *_about_fleet(node)], peers, warnings, room or Room.of_screen()
    )


def fleet_lines(nodes: Sequence[NodeStatus], room: Room | None = None) -> list[str]:
    """The node that was asked comes first, and then any that are down, silent or failed."""
    first, *others = nodes
    rows = [_node_row(node) for node in sorted(others, key=overview.by_name)]
    for peer in overview.absent(nodes):
        rows.append({"NODE": peer.name, "ADDRESS": peer.address, "STATE": "silent" if peer.alive else "down"})
    listed = {node.id for node in nodes} | {peer.id for peer in overview.absent(nodes)}
    for member in first.members:  # No link may remember a device that has been away for long.
        if member.id not in listed and member.state != "forgotten":
            rows.append({"NODE": member.name, "STATE": "down" if member.state == "down" else "silent"})
    rows.sort(key=lambda row: row["STATE"] not in ("down", "silent", "failed"))
    rows.insert(0, _node_row(first))
    states = ", ".join(f"{n} {state}" for state, n in Counter(row["STATE"] for row in rows).most_common())
    totals = f"Nodes: {states}. They have sent {_size(sum(node.bytes_sent for node in nodes))}."
    warnings = [f"Warning from {who}: {text}" for who, text in overview.grouped_warnings(nodes)]
    return _page([_bar(first), totals, *_about_fleet(first)], rows, warnings, room or Room.of_screen())


Show = Callable[[NodeStatus, list[str]], None]


@contextmanager
def live(console: Console, log: Callable[[str], None]) -> Iterator[Show]:
    """Yields a function that shows lines in place or, away from a terminal, logs progress now and then."""
    if console.is_terminal:
        with Live(console=console, auto_refresh=False) as screen:
            # The last line is empty, so that an echoed ^C cannot wrap and leave a stale line behind.
            yield lambda _, lines: screen.update(Text("\n".join([*lines, ""])), refresh=True)
        return
    began = logged = time.monotonic()

    def note(node: NodeStatus, _: list[str]) -> None:
        nonlocal logged
        now = time.monotonic()
        due = now - logged >= min(max(_PLAIN_SECONDS, (now - began) / 20), 600)
        if due and node.state in BUSY_STATES:
            logged = now
            log(plain(f"{_position(node)}, {_figures(node)}"))

    yield note
