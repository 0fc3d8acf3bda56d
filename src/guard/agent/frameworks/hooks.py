"""Changes to a framework's methods, which are undone when its training ends."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from .. import faults

Hook = Callable[..., Any]


class Hooks(ExitStack):
    lacks_a_method = False  # so that this is a version of the framework that guard does not know

    def replace(self, target: Any, name: str, hook: Hook) -> None:
        """Make `target.name(...)` call `hook(real, ...)`, whose exceptions reach the script.

        The method is replaced on the class, so that the target can still be copied and pickled.
        If the target is a class, `hook` is given the instance too.
        """
        owner = target if isinstance(target, type) else type(target)
        real = getattr(owner, name, None)
        if real is None:
            self.lacks_a_method = True
            return

        @wraps(real)
        def method(instance: Any, *arguments: Any, **named: Any) -> Any:
            if target is owner:
                return hook(real, instance, *arguments, **named)
            if target is instance:
                return hook(real.__get__(instance), *arguments, **named)
            return real(instance, *arguments, **named)

        self.set(owner, name, method)

    def watch(
        self, target: Any, name: str, before: Hook | None = None, after: Hook | None = None
    ) -> None:
        """Call these with the arguments of each `target.name(...)`. Their faults are contained."""
        first, last = (faults.guarded(hook or (lambda *_, **__: None)) for hook in (before, after))

        def hook(real: Hook, *arguments: Any, **named: Any) -> Any:
            first(*arguments, **named)
            result = real(*arguments, **named)
            last(*arguments, **named)
            return result

        self.replace(target, name, hook)

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)
