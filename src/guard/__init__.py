"""guard supervises training runs. Public names are listed in docs/api.md; the rest is private."""

# Every start of guard and of its keeper runs this file, so it imports nothing until a name is
# asked for. The types of its names are in __init__.pyi. It imports from every layer, so no module
# of guard's may import from it.

__path__.append(f"{__path__[0]}/compat")  # see compat/__init__.py

__all__ = [
    "GuardError",
    "ResourceLimitError",
    "RunManifest",
    "assert_within_limits",
    "calibrate_batch_size",
    "checkpoint",
    "hardware_profile",
    "load_modules",
    "log",
    "output_dir",
    "save",
    "seed_everything",
    "should_stop",
]


def __getattr__(name: str) -> object:
    match name:
        case "__version__":
            import guard.core as module
        case "GuardError" | "ResourceLimitError":
            import guard.core.errors as module
        case "checkpoint" | "log" | "output_dir" | "save" | "seed_everything":
            import guard.api.script as module
        case "should_stop":
            import guard.api.stopping as module
        case "RunManifest":
            import guard.api.notebook as module
        case "load_modules":
            import guard.api.modules as module
        case "assert_within_limits" | "calibrate_batch_size" | "hardware_profile":
            import guard.api.machine as module
        case _:
            raise AttributeError(f"module 'guard' has no attribute {name!r}")
    globals()[name] = getattr(module, name)  # so that a training loop pays for this only once
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
