"""Telling guard what this process does. A report that the disk refuses is dropped."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from . import protocol

_PROGRESS_BYTES = 256


def send(kind: str, **fields: Any) -> None:
    _write(protocol.REPORTS_SUFFIX, json.dumps({"kind": kind, **fields}) + "\n", os.O_APPEND)


def warn(topic: str, message: str) -> None:
    """guard gives one warning for each topic."""
    send("warning", topic=topic, message=message)


def send_progress(**fields: Any) -> None:
    _write(protocol.PROGRESS_SUFFIX, json.dumps(fields).ljust(_PROGRESS_BYTES), 0)


def _write(suffix: str, text: str, flags: int) -> None:
    with suppress(OSError):
        path = protocol.path(f"{os.getpid()}{suffix}")
        file = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)  # settings may hold secrets
        try:
            os.write(file, text.encode())
        finally:
            os.close(file)
