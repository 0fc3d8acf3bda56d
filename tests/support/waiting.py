import os
import time
from pathlib import Path


def wait_for(condition, timeout_s=60):
    """Poll until `condition()` is truthy, and return that. The timeout only ends a failing test."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never came true: {condition.__code__}"
        time.sleep(0.02)
    return result


def paths_in(top):
    """Everything under a folder that may be changing. `rglob` raises if a folder vanishes."""
    return [Path(at, name) for at, folders, files in os.walk(top) for name in folders + files]
