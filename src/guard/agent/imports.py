"""Calling the agent when a library has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    OnImport = Callable[[str, ModuleType], None]


def watch(names: Iterable[str], on_import: OnImport) -> None:
    """Call `on_import` once for each of these modules, as soon as its code has run."""
    waiting = {name for name in names if name not in sys.modules}
    sys.meta_path.insert(0, _Finder(waiting, on_import))
    for name in [name for name in names if name not in waiting]:
        on_import(name, sys.modules[name])


class _Finder:
    def __init__(self, waiting: set[str], on_import: OnImport) -> None:
        self._waiting, self._on_import = waiting, on_import
        self._finding: set[str] = set()  # another finder of this kind may ask all finders in turn

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, lambda: self._after(name))
        return spec  # type: ignore[no-any-return]

    def _after(self, name: str) -> None:
        if name in self._waiting and name in sys.modules:
            self._waiting.discard(name)
            self._on_import(name, sys.modules[name])


class _Loader:
    """Stands in for a module's loader only until the module's code runs."""

    def __init__(self, real: Any, after: Callable[[], None]) -> None:
        self._real, self._after = real, after

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._after()
