"""HOST:PORT, as users write it and as gRPC wants it."""

import ipaddress
import re
from collections.abc import Iterable

from moniqua.errors import MoniquaError

DEFAULT_PORT = 7450
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([a-z0-9_.-]{1,253}))(?::(\d{1,5}))?", re.ASCII)


def split_address(text: str, port: int = DEFAULT_PORT) -> tuple[str, int]:
    wanted = text.strip().lower()
    if wanted.count(":") > 1 and not wanted.startswith("["):
        wanted = f"[{wanted}]"
    match = _ADDRESS.fullmatch(wanted)
    # The resolver would read a port on its own, such as 7450, as the address 0.0.29.26.
    if not match or int(match[3] or 0) > 65535 or (match[2] or "").isdigit():
        raise MoniquaError(
            f"{text!r} is not an address. Write HOST or HOST:PORT, such as pi1:7450 or [::1]:7450."
        )
    return match[1] or match[2], int(match[3] or port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def clean_address(text: str) -> str:
    return join_address(*split_address(text))


def address_list(given: str | Iterable[str]) -> list[str]:
    """From one text or several, each with any number of addresses between commas or spaces."""
    text = given if isinstance(given, str) else ",".join(map(str, given))
    return [clean_address(part) for part in re.split(r"[,\s]+", text) if part]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
