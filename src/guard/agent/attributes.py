"""Reading an object's attributes without running any code of its class."""

from __future__ import annotations

from functools import cache
from types import MemberDescriptorType
from typing import Any


def attributes_of(value: Any) -> Any:
    """Its `__dict__`, or None if it has none."""
    try:
        base: Any = type if issubclass(type(value), type) else object
        return base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None


@cache
def slots_of(kind: type) -> dict[str, Any]:
    """By name, the descriptor of each slot that its Python code declares."""
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in bases for item in vars(base).items())
    return {name: member for name, member in members if type(member) is MemberDescriptorType}
