"""Asking another program a question, with a bound on the wait."""

import os
import subprocess
from pathlib import Path

from guard.core.errors import GuardError

_TIMEOUT_S = 20


def output(
    command: list[str], cwd: Path, *, env: dict[str, str] | None = None, stdin: bytes = b""
) -> bytes:
    name = os.path.basename(command[0])
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, input=stdin, capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise GuardError(f"{name} gave no answer in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise GuardError(f"cannot run {name}: {error.strerror}") from None
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise GuardError(f"{name} failed: {said or f'exit status {done.returncode}'}")
    return done.stdout
