"""Resuming this process: whether a part of the snapshot is its own, and saying how that went.

A part belongs to the trainer with the same identity or, failing that, to the same script with other
arguments.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from . import faults, identity, kept_files, project, protocol, reports, seeds

_RESUMED = "resumed"  # a file that says that the snapshot has been used
RETRAINING = "a finished training runs again, to get to the one that was stopped."

plan: dict[str, Any] = {}
parts: list[dict[str, Any]] = []
_pending_in: int | None = None  # the process that has taken its part, and not yet restored it


def prepare() -> None:
    """Called before the script's first line."""
    faults.on_turning_off = _on_fault
    with open(protocol.path(protocol.PLAN)) as file:
        plan.update(json.load(file))
    identity.replaced_arguments = plan.get("replaced_arguments", {})
    if plan.get("checkpoint") and not has_finished():
        kept_files.watch(plan["kept"], plan["since_ns"])
    folder = plan.get("snapshot")
    if folder is None or not os.path.isdir(folder):  # guard deletes it once there is a newer one
        return
    for name in sorted(name for name in os.listdir(folder) if name.endswith(".json")):
        with open(f"{folder}/{name}") as file:
            parts.append(json.load(file) | {"folder": f"{folder}/{name[:-5]}"})
    seeds.earlier_states = lambda: _earlier_states(sys.argv[0], project.process_name())
    if is_awaited():
        kept_files.watch(plan["kept"], plan["since_ns"])


def _on_fault(error: Exception) -> None:
    if is_pending():  # or the script would train from the start
        refuse(f"guard's agent failed: {error!r}")


@cache
def _earlier_states(script: str, name: str) -> dict[str, Any]:
    """The random state that this process began with in the attempt that saved the snapshot.

    Under `-m`, its script is not known while its packages are imported.
    """
    if not is_awaited():
        return {}
    own: dict[str, Any] = {"name": name}
    if script != "-m":
        own["script"] = project.portable(script)
    same = own | {"arguments": identity.arguments_digest()}
    same["earlier"] = sum(one.items() >= same.items() for one in identity.others().values())
    known = [(part["identity"], part["first_states"]) for part in parts]
    for wanted, trainers in ((same, known + parts[0]["others_first_states"]), (own, known)):
        for one, states in trainers:
            if one.items() >= wanted.items():
                return dict(states)
    return {}


def take_part() -> dict[str, Any] | None:
    """This process's part, if it has one. It must then call `finish` before it takes a step."""
    own = identity.own()
    found = [part for part in parts if part["identity"] == own]
    if not found and parts and own not in parts[0]["other_trainers"] and not _has_like_trained():
        found = [part for part in parts if _is_like(part) and not _is_over(part)]
        others = (one for one in parts[0]["other_trainers"] if _is_like({"identity": one}))
        if len(found) > 1 or (found and any(others)):
            refuse(f"{own['script']} trained more than once, and now has other arguments")
    if not found:
        return None
    if found[0]["format"] > protocol.SNAPSHOT_FORMAT:
        refuse("a newer guard saved it")
    set_pending()
    return found[0] | {"has_new_arguments": found[0]["identity"] != own}


def _is_like(part: dict[str, Any]) -> bool:
    return all(part["identity"][key] == identity.own()[key] for key in ("script", "name"))


def _is_over(part: dict[str, Any]) -> bool:
    """Whether its trainer went on to its end, so that one with other arguments is a later stage."""
    return not plan.get("has_added_arguments") and identity.has_ended(part["identity"])


def note_other_trainer() -> None:
    """This process is about to train, though the snapshot is still to be used by another."""
    script = identity.own()["script"]
    if any(one["script"] == script for one in parts[0]["other_trainers"]):
        reports.warn("retraining", RETRAINING)
    elif all(map(_is_over, parts)):
        finish(
            None, 0, ["the trainer that saved the snapshot had ended, and this one starts afresh"]
        )
    else:
        saver = parts[0]["identity"]["script"]
        refuse(f"{saver} saved the snapshot, and {script} would train from its start")


def _has_like_trained() -> bool:
    """Whether the part may have gone to an earlier process, so that this is a later stage."""
    return (
        any(_is_like({"identity": one}) for one in identity.others().values()) and not is_awaited()
    )


def set_pending() -> None:
    """This process is to load a snapshot or checkpoint, and must then call `finish`."""
    global _pending_in
    _pending_in = os.getpid()


def is_from_earlier_attempts(path: Any) -> bool:
    """Whether this file or folder was last changed while they ran."""
    return bool(plan["since_ns"] <= os.stat(path).st_mtime_ns <= plan["until_ns"])


def is_pending() -> bool:
    return _pending_in is not None and _pending_in == os.getpid()  # each step asks


def is_awaited() -> bool:
    """Whether the snapshot has yet to be used, by this process or a later one."""
    return bool(parts) and not has_finished()


def has_finished() -> bool:
    return os.path.exists(protocol.path(_RESUMED))


def finish(part: dict[str, Any] | None, step: int, inexact_because: list[str]) -> None:
    """The state is back. With no `part`, a framework has loaded the script's own checkpoint."""
    global _pending_in
    reasons = plan["changed"] + inexact_because
    if part is not None:
        reasons += part["inexact_because"]
        if part["has_new_arguments"]:
            reasons.insert(0, "its arguments have changed")
        world_size = project.rank_and_world_size()[1]
        if world_size > 1 and world_size != len(parts):
            refuse(f"it has {world_size} ranks now, and had {len(parts)}")
    for path in kept_files.begun_again():  # one that only the set-up wrote holds no work
        kept_files.discard_if_older(path, part["first_step_ns"] if part else 0)
    begun_again = kept_files.begun_again()
    reasons += [f"its set-up began {project.relative(path)} again" for path in begun_again]
    if reasons and plan["exact"]:
        refuse(f"--exact was given, and {reasons[0]}")
    for path in begun_again:
        aside = project.relative(kept_files.set_aside(path, step))
        reports.warn(aside, f"what {project.relative(path)} held before the stop is in {aside}.")
    # With new arguments, a file that only the set-up wrote, such as a list of them, is to change.
    replaceable_ns = part["first_step_ns"] if part and part["has_new_arguments"] else 0
    kept_files.put_back(identity.others(), replaceable_ns=replaceable_ns)
    with open(protocol.path(_RESUMED), "w"):
        _pending_in = None
    reasons = list(dict.fromkeys(reasons))
    reports.send("resumed", step=step, inexact_because=reasons, parts=len(parts) if part else 1)


def changes_in(names: Iterable[str]) -> list[str]:
    """Why a resume is not exact, if these files or settings are not as they were."""
    return [f"{name} has changed" for name in names]


def note_inexact(because: str) -> None:
    """For a difference that shows only after the script has carried on."""
    if plan["exact"]:
        refuse(f"--exact was given, and {because}")
    reports.send("inexact", because=because)


def refuse(why: str) -> NoReturn:
    """End the process at once, so that no `finally` of the script's saves untrained weights."""
    reports.send("refused", why=why)
    with suppress(Exception):
        kept_files.put_back(identity.others())
        sys.stdout.flush()
    os._exit(protocol.REFUSED_STATUS)
