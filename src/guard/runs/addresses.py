"""How a remote is written: a name from guard.toml, a URL or a folder.

An address with a credential in it is refused without being quoted, so that the credential can
reach no record or message.
"""

import os
import re
from pathlib import Path

_HOST = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])"
_FORMS = {
    "s3": (r"[\w.-]+(/.*)?", "s3://BUCKET/FOLDER"),
    "sftp": (rf"([\w.-]+@)?{_HOST}(:[0-9]{{1,5}})?/.*", "sftp://USER@HOST:PORT/FOLDER"),
    "wandb": (r"[^/:@]+/[^/:@]+", "wandb://ENTITY/PROJECT"),
}
_CREDENTIALS = (
    "a remote cannot have a password, a token or a ?query in it, as records name it. "
    "S3 takes its keys from the AWS_ variables or ~/.aws, and SFTP from ssh-agent or ~/.ssh"
)


def is_name(text: str) -> bool:
    """Whether it names a remote in guard.toml.

    A folder must have a slash, so that a mistyped name cannot quietly become one.
    """
    return text not in (".", "..", "~") and re.fullmatch(r"[^/:@]+", text) is not None


def parse_remote(typed: str) -> str | None:
    """The address in its normal form, or None for `none`. Raises ValueError."""
    text = typed.strip()
    if text.lower() in ("none", "off"):
        return None
    if not text or "\0" in text:
        raise ValueError("a remote is a name from guard.toml, a URL or a folder")
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        if ":" in text.partition("/")[0] or _has_password(text):
            raise ValueError(f"write a server as {_FORMS['sftp'][1]}")
        return text
    scheme = scheme.lower()
    if "?" in rest or _has_password(rest) or (scheme != "sftp" and "@" in rest.partition("/")[0]):
        raise ValueError(_CREDENTIALS)
    if scheme == "file" and rest.startswith("/"):
        return rest
    if scheme not in _FORMS:
        raise ValueError(f"a remote is a folder, {', '.join(form for _, form in _FORMS.values())}")
    rest = rest if scheme == "sftp" else rest.rstrip("/")
    if not re.fullmatch(_FORMS[scheme][0], rest):
        raise ValueError(f"write it as {_FORMS[scheme][1]}")
    return f"{scheme}://{rest}"


def anchored(address: str, folder: Path) -> str:
    """The address with a relative path made absolute, from `folder`. A URL stays as it is."""
    if not address or ":" in address.partition("/")[0]:
        return address
    return os.path.normpath(folder / os.path.expanduser(address))


def _has_password(address: str) -> bool:
    return "@" in address.partition(":")[2]
