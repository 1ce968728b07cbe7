"""The job's one secret. Whoever holds it is a member of the fleet."""

import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from moniqua._util.files import write_atomically
from moniqua.errors import MoniquaError

_PREFIX = "moniqua1-"  # the digit is the format's version
_PATTERN = _PREFIX + "[0-9a-f]{64}"
_MAX_FILE_BYTES = 1024


@dataclass(frozen=True)
class Token:
    secret: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "Token":
        return cls(secrets.token_bytes(32))

    @classmethod
    def read(cls, path: Path) -> "Token":
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(_MAX_FILE_BYTES).strip()
        except OSError as error:
            if re.search(_PATTERN, str(path), re.IGNORECASE):  # a pasted token must not reach a log
                raise MoniquaError("Give the path of the token's file, and not the token itself.") from None
            raise MoniquaError(
                f"Cannot read the token {path}: {error.strerror}. Copy `token` from the job's folder."
            ) from None
        if not re.fullmatch(_PATTERN, text, re.IGNORECASE):
            raise MoniquaError(
                f"{path} is not a Moniqua token. Copy `token` from the job's folder, unchanged."
            )
        return cls(bytes.fromhex(text[len(_PREFIX) :]))

    def write(self, path: Path) -> None:
        write_atomically(path, f"{_PREFIX}{self.secret.hex()}\n".encode(), mode=0o600)
