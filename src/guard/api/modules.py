"""`load_modules`: starting a model from parts of several runs' checkpoints."""

import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from guard.api import context
from guard.core.errors import GuardError, UsageError
from guard.core.text import guard_message
from guard.launch.fetch import fetch_run
from guard.launch.restore import materialized
from guard.launch.selection import select
from guard.runs.records import Checkpoint
from guard.runs.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

Tensors = dict[str, "Tensor"]

# Where trainers put the weights, the likeliest first. Lightning modules often wrap a `model`.
_NESTINGS = (
    *("", "state_dict.", "model.", "model_state_dict.", "model_state.", "net.", "network."),
    *("weights.", "state_dict.model.", "state_dict.net.", "model.state_dict."),
)
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DDP's, and torch.compile's
_NOT_WEIGHTS = re.compile(r"optim|scheduler|scaler|sampler|rng_state|training_args|dl_state")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_MAX_NAMED = 5


def load_modules(
    model: "nn.Module", sources: Mapping[str, str | Iterable[str]]
) -> dict[str, list[str]]:
    """Load parts of runs: `load_modules(model, {"pretrain@best": ["encoder"], "sft": ["head"]})`.

    A prefix names a submodule or a tensor, and "" all of them. Returns the names that each run
    supplied. Raises GuardError, with the model unchanged, unless every tensor is there and fits.
    """
    import torch

    own = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    wanted = {reference: _listed(reference, prefixes) for reference, prefixes in sources.items()}
    names = {reference: _own_names(own, prefixes) for reference, prefixes in wanted.items()}
    _refuse_overlap(own, names)
    chosen: Tensors = {}
    for reference, prefixes in wanted.items():
        fetch_run(Settings({}, Path.cwd()), context.runs_dir(), os.fspath(reference), _say)
        run, checkpoint = select(context.runs_dir(), os.fspath(reference))
        with materialized(run, checkpoint) as path:
            saved = _unnested(_read(path, checkpoint), names[reference])
        chosen |= _fitting(reference, saved, own, prefixes)
    model.load_state_dict(chosen, strict=False)
    return names


def _say(message: str) -> None:
    print(guard_message(message), file=sys.stderr)


def _listed(reference: str, prefixes: str | Iterable[str]) -> list[str]:
    given = [prefixes] if isinstance(prefixes, str) else list(prefixes)
    if not given:
        raise UsageError(f'no prefix is given for {reference}; [""] takes all of it')
    return [_plain(prefix.rstrip(".") + ".").rstrip(".") for prefix in given]


def _own_names(own: Tensors, prefixes: list[str]) -> list[str]:
    for prefix in prefixes:
        if not _under(own, [prefix]):
            raise UsageError(f"the model has nothing under {prefix!r}; it has {_tops(own)}")
    return _under(own, prefixes)


def _refuse_overlap(own: Tensors, names: dict[str, list[str]]) -> None:
    suppliers: dict[int, str] = {}  # by tensor, which two names share if they are tied
    for reference, listed in names.items():
        for name in listed:
            if (other := suppliers.setdefault(id(own[name]), reference)) != reference:
                raise UsageError(f"{name} would come from both {other} and {reference}")


def _fitting(reference: str, saved: Tensors, own: Tensors, prefixes: list[str]) -> Tensors:
    from torch.nn.parameter import is_lazy

    # safetensors keeps tied weights under one of their names only.
    by_tensor = {id(own[name]): saved[_plain(name)] for name in own if _plain(name) in saved}
    chosen = {
        name: saved.get(_plain(name), by_tensor[id(own[name])])
        for name in _under(own, prefixes)
        if id(own[name]) in by_tensor
    }
    for prefix in prefixes:
        if not _under(chosen, [prefix]):
            raise GuardError(f"{reference} has nothing for {prefix!r}; it has {_tops(saved)}")
    if missing := [name for name in _under(own, prefixes) if name not in chosen]:
        raise GuardError(f"{reference} lacks {_some(missing)}")
    if extra := sorted(set(_under(saved, prefixes)) - set(map(_plain, own))):
        raise GuardError(f"{reference} has {_some(extra)}, which the model lacks")
    for name, tensor in chosen.items():
        if not is_lazy(own[name]) and tensor.shape != own[name].shape:
            theirs, ours = list(tensor.shape), list(own[name].shape)
            raise GuardError(f"{name} has the shape {theirs} in {reference}, but {ours} here")
    return chosen


def _read(path: Path, checkpoint: Checkpoint) -> Tensors:
    files = [path]
    if checkpoint.files is not None:
        members = [f.path for f in checkpoint.files if not _NOT_WEIGHTS.search(f.path)]
        safe = [path / name for name in members if name.endswith(".safetensors")]
        files = safe or [path / name for name in members if name.endswith(_TORCH_SUFFIXES)]
    if not files:
        raise GuardError(f"{checkpoint.path} has no weights in a torch.save or safetensors file")
    return {name: tensor for file in files for name, tensor in _flattened(_load(file), "")}


def _load(file: Path) -> object:
    import torch

    if file.suffix == ".safetensors":
        try:
            from safetensors.torch import load_file
        except ImportError:
            raise GuardError(f"reading {file.name} needs: pip install safetensors") from None
        return load_file(file)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise GuardError(
            f"{file.name} cannot be loaded with weights_only=True, and guard never runs a "
            "checkpoint's code. Allow classes you trust with torch.serialization.add_safe_globals"
        ) from error


def _flattened(saved: Any, prefix: str) -> Iterator[tuple[str, "Tensor"]]:
    import torch

    for key, value in saved.items() if isinstance(saved, Mapping) else ():
        if torch.is_tensor(value):
            yield _plain(f"{prefix}{key}"), value
        else:
            yield from _flattened(value, f"{prefix}{key}.")


def _unnested(saved: Tensors, names: list[str]) -> Tensors:
    """The part of a checkpoint that has the most of these names, or else any likely one."""
    parts = [
        {key.removeprefix(root): tensor for key, tensor in saved.items() if key.startswith(root)}
        for root in _NESTINGS
    ]
    best = max(parts, key=lambda part: sum(_plain(name) in part for name in names))
    if any(_plain(name) in best for name in names):
        return best
    return next(filter(None, parts[1:]), saved)


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _under(names: Iterable[str], prefixes: list[str]) -> list[str]:
    """`layers.1` takes `layers.1.weight`, but not `layers.10.weight`."""
    starts = tuple(f"{prefix}." if prefix else "" for prefix in prefixes)
    return [name for name in names if f"{_plain(name)}.".startswith(starts)]


def _tops(names: Iterable[str]) -> str:
    return _some(list(dict.fromkeys(_plain(name).partition(".")[0] for name in names))) or "none"


def _some(names: list[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + f" and {more} more" * (more > 0)
