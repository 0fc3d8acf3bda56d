"""Which processes of a tree are the trainers, and which only started them."""

import os
import re
from typing import NamedTuple

from guard.core import procfs

# These would go on to their next command once a trainer exits.
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "ash"}
_SHELLS |= {"make", "just", "xargs", "parallel"}
# These would kill the other ranks once one fails, or start them again.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("accelerate.commands.accelerate_cli", "deepspeed", "deepspeed.launcher.launch"),
    *("mpirun", "mpiexec", "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "prterun", "horovodrun"),
    *("uv", "uvx", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda", "mamba", "micromamba"),
    *("timeout", "time", "flock", "setsid", "xvfb-run"),
}
# In `python train.py | tee log`, a trainer that lost its reader would die before it saved.
_PLUMBING = {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "ts", "tr", "cut", "tail"}
_PLUMBING |= {"head", "gzip", "zstd", "logger", "sleep"}
_COLLECTIVE_THREADS = (b"pt_nccl", b"pt_gloo", b"gloo_tcp")


class Roles(NamedTuple):
    trainers: list[int]
    shells: list[int]
    launchers: list[int]


def assign(members: dict[int, procfs.Stat], child: int | None) -> Roles:
    """The trainers are the topmost processes that are not merely shells or launchers.

    Daemons that have left the child's subtree are no trainers while it lives: a save may need them.
    """
    roles = Roles([], [], [])
    tops = (
        [child] if child in members else [p for p, s in members.items() if s.parent not in members]
    )
    for pid in tops:
        _descend(pid, members, roles)
    if not roles.trainers:  # a shell script can be the whole job
        return Roles(tops, [], [])
    return roles


def _descend(pid: int, members: dict[int, procfs.Stat], roles: Roles) -> None:
    name = _program(procfs.command_line(pid))
    if name in _SHELLS or name in _LAUNCHERS:
        (roles.shells if name in _SHELLS else roles.launchers).append(pid)
        for child in (child for child, stat in members.items() if stat.parent == pid):
            _descend(child, members, roles)
    elif name not in _PLUMBING:
        roles.trainers.append(pid)


def _program(command: list[str]) -> str:
    """The program's name or, for Python, that of its script or module."""
    name = os.path.basename(command[0]).lstrip("-")
    if not re.fullmatch(r"python[\d.]*t?", name):
        return name
    arguments = iter(command[1:])
    for argument in arguments:
        if argument in ("-W", "-X"):
            next(arguments, None)
        elif argument == "-c":
            break
        elif not argument.startswith("-"):
            script = os.path.basename(argument)
            return script if script in _LAUNCHERS else name
    return name


def several_ranks(pids: list[int]) -> bool:
    """Whether the tree waits in collectives, which time out during a long pause."""
    sizes = (procfs.environment(pid).get("WORLD_SIZE", "") for pid in pids)
    if any(size.isdecimal() and int(size) > 1 for size in sizes):
        return True
    return sum(map(_has_process_group, pids)) > 1  # mp.spawn's ranks set the variable too late


def _has_process_group(pid: int) -> bool:
    names = (procfs.read(f"/proc/{pid}/task/{tid}/comm") for tid in procfs.threads(pid))
    return any(name.startswith(_COLLECTIVE_THREADS) for name in names)
