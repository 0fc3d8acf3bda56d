"""guard supervises training runs. Public names are listed in docs/api.md; the rest is private."""

# Every start of guard and of its keeper runs this file, so it imports nothing. The types of its
# names are in __init__.pyi.

__version__ = "0.1.0"

_HOMES = {
    "GuardError": "guard.core.errors",
    "ResourceLimitError": "guard.core.errors",
    "RunManifest": "guard.api.notebook",
    "assert_within_limits": "guard.api.machine",
    "calibrate_batch_size": "guard.api.machine",
    "checkpoint": "guard.api.script",
    "hardware_profile": "guard.api.machine",
    "load_modules": "guard.api.modules",
    "log": "guard.api.script",
    "output_dir": "guard.api.script",
    "save": "guard.api.script",
    "seed_everything": "guard.api.script",
    "should_stop": "guard.api.stopping",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'guard' has no attribute {name!r}")
    globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
