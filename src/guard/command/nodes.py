"""How a job is spread over nodes, according to its command and its environment."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guard.command.launchers import ACCELERATE_LAUNCH, STARTS_OTHER_NODES, TORCHRUN


def _any_of(programs: set[str]) -> str:
    return rf"\b({'|'.join(map(re.escape, sorted(programs)))})\b"


# The launcher and its own options, up to the script. This is matched against the command's text,
# not its words, because a shell's -c holds them all in one word.
_LAUNCH = _any_of({*TORCHRUN, *ACCELERATE_LAUNCH, "accelerate launch"}) + r"(.*?)(?:\.py\b|$)"


class NodeLayout(NamedTuple):
    nodes: int
    fewest_nodes: int  # less than `nodes` in an elastic job
    number: int | None  # of this node, from 0
    world_size: int | None
    fans_out: bool  # the command starts the other nodes itself, and they have no guard

    @property
    def has_other_guards(self) -> bool:
        """Whether other nodes of the job run a guard of their own."""
        return self.nodes > 1 and not self.fans_out


def node_layout(command: Sequence[str], environment: Mapping[str, str]) -> NodeLayout:
    text = " ".join(command)
    launch = re.search(_LAUNCH, text, re.DOTALL)
    options = launch[2] if launch else ""
    is_torchrun = launch is not None and launch[1] in TORCHRUN
    number = _first_int(
        _option_value(options, "node.rank|machine.rank"),
        environment.get("PET_NODE_RANK") if is_torchrun else None,
        environment.get("NODE_RANK"),
    )
    stated = _option_value(options, "nnodes|num.machines")
    if is_torchrun and stated is None:
        stated = environment.get("PET_NNODES", "1")
    fewest, _, most = (stated or "").rpartition(":")
    # Only srun sets the step's count: a batch script runs once, however many nodes its job has.
    in_step = environment.get("SLURM_STEP_NUM_NODES")
    nodes = _first_int(most, None if number is None else environment.get("NNODES"), in_step) or 1
    if number is None and _first_int(in_step, environment.get("SLURM_NNODES")) in (None, nodes):
        number = _first_int(environment.get("SLURM_NODEID"))
    per_node = _first_int(_option_value(options, "nproc.per.node"))
    world_size = _first_int(_option_value(options, "num.processes")) or (
        per_node * nodes if per_node and not fewest else None
    )
    if "LOCAL_RANK" in environment:  # without it, WORLD_SIZE may count nodes
        world_size = world_size or _first_int(environment.get("WORLD_SIZE"))
    fans_out = re.search(
        _any_of(STARTS_OTHER_NODES), text[: launch.start()] if launch else command[0]
    )
    return NodeLayout(nodes, _first_int(fewest) or nodes, number, world_size, fans_out is not None)


def _option_value(options: str, names: str) -> str | None:
    """The value of the option whose name matches `names`. As in argparse, the last one wins."""
    values: list[str] = re.findall(rf"\s--(?:{names})[= ]+[\"']?([^\s\"']+)", options)
    return values[-1] if values else None


def _first_int(*texts: str | None) -> int | None:
    return next((int(text) for text in texts if text and re.fullmatch(r"\d{1,9}", text)), None)
