"""Telling a run's trainers apart, in a way that holds from one attempt to the next.

A trainer's *identity* is its script, its arguments, its rank, and how many trainers with those same
three came before it, as when a shell script runs one command several times.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

from . import project, protocol, seeds

_CLAIM_SUFFIX = ".trainer"

replaced_arguments: dict[str, str] = {}  # those that guard has changed, each with its usual value


def own() -> dict[str, Any]:
    """This process's identity. The first call claims it."""
    return _claim(os.getpid())


@cache
def _claim(pid: int) -> dict[str, Any]:
    command = {
        "script": project.portable(sys.argv[0]),
        "arguments": arguments_digest(),
        "name": project.process_name(),
    }
    for earlier in count():
        claim = protocol.path(f"{_digest(command)}-{earlier}{_CLAIM_SUFFIX}")
        with suppress(FileExistsError), open(claim, "x") as file:
            json.dump([pid, command | {"earlier": earlier}, seeds.first_states], file)
            break
    return command | {"earlier": earlier}


def arguments_digest() -> str:
    """The arguments themselves may hold a secret."""
    arguments = sys.argv[1:]
    for given, usual in replaced_arguments.items():
        arguments = [usual if word == given else word for word in arguments]
    run = os.path.normpath(protocol.path(protocol.RUN))  # a project may be moved, with its runs
    return _digest(
        [word.replace(run, "{run}").replace(project.absolute(""), ".") for word in arguments]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def others() -> dict[int, dict[str, Any]]:
    """By pid, the identities of the attempt's other trainers so far, ended or not."""
    return {pid: one for pid, one, _ in _other_claims()}


def others_first_states() -> list[Any]:
    """For each of those, its identity and the random state that it began with."""
    return [claim[1:] for claim in _other_claims()]


def _other_claims() -> list[Any]:
    found = []
    for name in os.listdir(protocol.path("")):
        if name.endswith(_CLAIM_SUFFIX):
            with suppress(ValueError), open(protocol.path(name)) as file:
                found.append(json.load(file))
    return [claim for claim in found if claim[0] != os.getpid()]


def note_end() -> None:
    """This trainer is exiting by itself. A snapshot of it may outlive it."""
    with suppress(OSError), open(protocol.path(protocol.ENDED), "a") as file:
        print(_digest(own()), file=file)


def has_ended(trainer: dict[str, Any]) -> bool:
    """Whether the trainer with this identity came to its end, in any attempt."""
    with suppress(OSError), open(protocol.path(protocol.ENDED)) as file:
        return _digest(trainer) in file.read()
    return False
