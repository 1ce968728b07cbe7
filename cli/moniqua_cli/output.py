"""What commands print. Names and warnings may come from peers, so control characters are escaped."""

import json
from collections.abc import Iterable
from typing import Any

import click

from moniqua._util.text import plain


def say(line: str) -> None:
    click.echo(plain(line))


def warn(text: str) -> None:
    click.echo(plain(f"Warning: {text}"), err=True)


def show(lines: Iterable[str], document: dict[str, Any], as_json: bool) -> None:
    click.echo(json.dumps(document) if as_json else "\n".join(map(plain, lines)))


def capped(lines: list[str], most: int = 40) -> list[str]:
    more = len(lines) - most
    return lines if more <= 1 else [*lines[:most], f"  ... and {more:,} more, which --json lists"]
