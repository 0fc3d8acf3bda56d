"""The secret in the live page's address. It outlasts a server, so that bookmarks keep working."""

import os
import secrets
from contextlib import suppress

from guard.core.atomic import write_atomic
from guard.daemon.queue import make_private
from guard.runs.state import state_folder

_FILE = "serve.token"


def saved_token(*, renew: bool = False) -> str:
    """The user's own, made at its first use. Raises GuardError or OSError if it cannot be kept."""
    make_private(folder := state_folder())
    with suppress(FileNotFoundError):
        if not renew and (token := (folder / _FILE).read_text(errors="replace").strip()):
            return token
    write_atomic(folder / _FILE, (token := secrets.token_hex(16)).encode(), mode=0o600)
    return token


def is_saved_token(given: str) -> bool:
    """The file is read each time, so that a new token also holds for a server that is running."""
    try:
        token = (state_folder() / _FILE).read_bytes().strip()
    except OSError:
        return False
    return bool(token) and secrets.compare_digest(token, given.encode(errors="replace"))


def page_address(host: str, port: int, token: str) -> str:
    """For a server that listens there."""
    name = os.uname().nodename if host in ("", "0.0.0.0", "::") else host
    return f"http://{f'[{name}]' if ':' in name else name}:{port}/?token={token}"
