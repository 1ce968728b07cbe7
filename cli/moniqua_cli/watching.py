"""What `moniqua status` prints, once or until Ctrl-C."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress

import click
from rich.console import Console

from moniqua._util.text import plain
from moniqua.api import overview
from moniqua.api.client import Client
from moniqua.errors import MoniquaError
from moniqua.status import NodeStatus
from moniqua_cli import display


def _lines(nodes: list[NodeStatus], everyone: bool, room: display.Room) -> list[str]:
    return display.fleet_lines(nodes, room) if everyone else display.node_lines(nodes[0], room)


def print_once(nodes: list[NodeStatus], everyone: bool) -> None:
    """A pipe gets every column, and whole lines."""
    room = display.Room(shutil.get_terminal_size().columns) if sys.stdout.isatty() else display.Room()
    click.echo("\n".join(_lines(nodes, everyone, room)))


def keep_showing(
    connect: Callable[[], Client], ask: Callable[[Client], list[NodeStatus]], everyone: bool
) -> None:
    """A daemon that goes away is waited for. One that was never there is an error."""
    console, nodes, told = Console(), list[NodeStatus](), None
    with (
        suppress(KeyboardInterrupt),
        closing(overview.follow(connect, ask)) as answers,
        display.live(console, click.echo) as show,
    ):
        for answer in answers:
            if isinstance(answer, MoniquaError):
                if not nodes:
                    raise answer
                news: object = plain(f"Waiting for the daemon. {answer}")
                if console.is_terminal:
                    show(nodes[0], [str(news)])
                elif news != told:
                    click.echo(news)
            else:
                nodes, news = answer, [(node.state, node.warnings) for node in answer]
                if news != told and not console.is_terminal:
                    print_once(nodes, everyone)
                show(nodes[0], _lines(nodes, everyone, display.Room.of_screen()))
            told = news
            time.sleep(overview.poll_seconds(len(nodes)))
