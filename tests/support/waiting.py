import time


def wait_for(condition, timeout_s=60):
    """Poll until `condition()` is truthy, and return that. The timeout only ends a failing test."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never came true: {condition.__code__}"
        time.sleep(0.02)
    return result
