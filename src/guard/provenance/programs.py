"""Running a short-lived program, such as git, to read its output."""

import os
import subprocess
from pathlib import Path

from guard.core.errors import GuardError

TIMEOUT_S = 20


def program_output(
    command: list[str],
    cwd: Path,
    *,
    env: dict[str, str] | None = None,
    stdin: bytes = b"",
    timeout_s: float | None = TIMEOUT_S,
) -> bytes:
    """The program's stdout. Raises GuardError if it cannot start, fails or times out."""
    name = os.path.basename(command[0])
    try:
        result = subprocess.run(
            command, cwd=cwd, env=env, input=stdin, capture_output=True, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise GuardError(f"{name} gave no answer in {timeout_s} s") from None
    except OSError as error:
        raise GuardError(f"cannot run {name}: {error.strerror}") from None
    if result.returncode:
        first_line = os.fsdecode(result.stderr).strip().partition("\n")[0]
        raise GuardError(f"{name} failed: {first_line or f'exit status {result.returncode}'}")
    return result.stdout
