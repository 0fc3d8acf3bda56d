"""Keeping a changed learning rate or schedule, which a framework's checkpoint would put back."""

from __future__ import annotations

from typing import Any

Settings = list[dict[str, Any]]  # one for each group of an optimizer, and for each scheduler


def holders(optimizers: list[Any], schedulers: list[Any]) -> Settings:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return groups + [vars(scheduler) for scheduler in schedulers]


def copy_of(live: Settings) -> Settings:
    """To be taken before any step, and before a checkpoint is loaded."""
    return [{name: value for name, value in one.items() if _is_setting(value)} for one in live]


def keep_changed(earlier: Settings, now: Settings, live: Settings) -> None:
    """After loading, apply each setting that differs between the two results of `copy_of`."""
    for old, new, holder in zip(earlier, now, live):
        changed = {name for name in old if name in new and _listed(old[name]) != _listed(new[name])}
        holder.update({name: new[name] for name in changed - {"lr", "_last_lr"}})
        base = next((name for name in ("max_lr", "initial_lr", "lr") if name in new), None)
        if base in changed and old[base]:  # a schedule has scaled it since
            holder["lr"] *= new[base] / old[base]


def _is_setting(value: Any) -> bool:
    return all(type(item) in (bool, int, float, str) for item in _listed(value))


def _listed(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple) else [value]
