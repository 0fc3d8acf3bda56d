"""The secret in the live page's address. It outlasts a server, so that bookmarks keep working."""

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


def page_address(host: str, port: int, token: str) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/?token={token}"
