"""`moniqua token` and `moniqua certificates`."""

import os
from pathlib import Path

import click

from moniqua._util.files import require_absent, write_atomically
from moniqua.errors import MoniquaError
from moniqua.store.folder import StateFolder
from moniqua.tokens import Token
from moniqua_cli.options import PATH, state_option
from moniqua_cli.output import say


@click.command()
@click.argument("file", type=PATH)
def token(file: Path) -> None:
    """Write a new token, to replace one that has leaked."""
    if os.path.lexists(file):
        raise MoniquaError(f"{file} already exists, and a fleet may still need it. Choose another name.")
    Token.new().write(file)
    say(f"Wrote {file}. Stop the fleet, and start each node with --token-file {file}.")


@click.command()
@click.argument("folder", type=PATH)
@state_option
@click.option("--token-file", type=PATH, help="The job's token, in place of --state.")
def certificates(folder: Path, state: Path, token_file: Path | None) -> None:
    """Write what grpcurl or another gRPC client needs to call the fleet."""
    from moniqua.transport import tls

    kept = StateFolder(state).token
    if not token_file and not kept.exists():
        raise MoniquaError(f"Found no token in {kept.parent}. Give the daemon's --state, or --token-file.")
    issued = tls.issue(Token.read(token_file or kept))
    for name in ("ca.pem", "cert.pem", "key.pem"):
        # Never overwrite one: it may be another service's only copy.
        require_absent(folder / name, "Remove it, or choose another folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(folder / "ca.pem", issued.authority)
    write_atomically(folder / "cert.pem", issued.own)
    write_atomically(folder / "key.pem", issued.key, mode=0o600)
    say(f"Wrote ca.pem, cert.pem and key.pem in {folder}. Guard the key as you do the token.")
