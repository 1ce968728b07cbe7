"""Writes measured figures into a page of the docs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import click


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def outcome(met: bool) -> str:
    return "met" if met else "**missed**"


def fill(page: Path, blocks: Iterable[str], part: str = "results") -> None:
    start, end = f"<!-- {part}: start -->", f"<!-- {part}: end -->"
    before, _, rest = page.read_text().partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise click.ClickException(f"{page} needs the lines {start} and {end}")
    page.write_text("\n\n".join([before + start, *blocks, end + after]))
