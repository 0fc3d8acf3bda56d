"""Running other code in the place of the script that Python was started with."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

_scripts: list[CodeType] = []


def replace_with(code_of: Callable[[str], CodeType | None]) -> None:
    """`code_of` is given the script's path. If it returns None, the script runs as it is.

    Python compiles a script without any loader, unless a path hook takes it for a package.
    """

    def hook(path: str) -> Any:
        code = code_of(os.path.abspath(path)) if path.endswith(".py") else None
        if code is None:
            raise ImportError
        return _ScriptFinder(path, code)

    sys.path_hooks.insert(0, hook)


class _ScriptFinder:
    def __init__(self, path: str, code: CodeType) -> None:
        self._path, self._file, self._code = path, os.path.abspath(path), code

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        spec = ModuleSpec(name, self, origin=self._file)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def exec_module(self, module: object) -> None:
        raise ImportError("a script is run, not imported")

    def create_module(self, spec: object) -> None:
        return None

    def get_code(self, name: str) -> CodeType:
        """Code that first undoes what running it as a package has changed."""
        sys.path.remove(self._path)
        is_first = sys.argv[0] == self._path or os.path.abspath(sys.argv[0]) == self._file
        folder = os.path.dirname(os.path.realpath(self._file))
        if is_first and folder not in sys.path[:1] and not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, folder)
        _scripts[:] = [self._code]
        start = f"__import__('sys').modules[{__name__!r}].run_script(globals())"
        return compile(start, "<guard>", "exec")


def run_script(variables: dict[str, Any]) -> None:
    loader = SourceFileLoader("__main__", variables["__file__"])
    variables.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
    exec(_scripts.pop(), variables)
