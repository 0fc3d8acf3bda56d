"""Keeping a changed learning rate or schedule, which a framework's checkpoint would put back."""

from __future__ import annotations

from typing import Any

_RATES = ("lr", "initial_lr", "max_lr")


def as_made(optimizers: list[Any], schedulers: list[Any]) -> list[dict[str, Any]]:
    """Their settings, to be taken before any step and before a checkpoint is loaded."""
    return [
        {name: value for name, value in holder.items() if _is_setting(value)}
        for holder in _holders(optimizers, schedulers)
    ]


def keep_changed(
    earlier: list[dict[str, Any]],
    now: list[dict[str, Any]],
    optimizers: list[Any],
    schedulers: list[Any],
) -> None:
    """After loading, apply each setting that differs between the two results of `as_made`."""
    for old, new, holder in zip(earlier, now, _holders(optimizers, schedulers)):
        changed = {name for name in old if name in new and _listed(old[name]) != _listed(new[name])}
        base = next((name for name in reversed(_RATES) if name in new), None)
        for name in changed - {"lr", "_last_lr"}:
            holder[name] = new[name]
        if base in changed and old[base]:  # a schedule has scaled it since
            holder["lr"] *= new[base] / old[base]


def _holders(optimizers: list[Any], schedulers: list[Any]) -> list[dict[str, Any]]:
    return [*(group for one in optimizers for group in one.param_groups), *map(vars, schedulers)]


def _is_setting(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in (bool, int, float, str) for item in items)


def _listed(value: Any) -> Any:
    return list(value) if type(value) is tuple else value  # as it comes back from JSON
