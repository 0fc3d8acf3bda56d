"""`load_modules`: starting a model from parts of several runs' checkpoints."""

import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from guard.agent.protocol import WEIGHTS_KEY
from guard.api import context
from guard.core.errors import GuardError, UsageError
from guard.core.text import first_few, guard_message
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
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # added by DDP and torch.compile
_NOT_WEIGHTS = re.compile(r"optim|scheduler|scaler|sampler|rng_state|training_args|dl_state")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def load_modules(
    model: "nn.Module", sources: Mapping[str, str | Iterable[str]]
) -> dict[str, list[str]]:
    """Load parts of runs: `load_modules(model, {"pretrain@best": ["encoder"], "sft": ["head"]})`.

    A prefix names a submodule or a tensor, and "" all of them. Returns the names that each run
    supplied. Raises GuardError, with the model unchanged, unless every tensor is there and fits.
    """
    import torch

    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    wanted = {
        reference: _normalize_prefixes(reference, prefixes)
        for reference, prefixes in sources.items()
    }
    names = {reference: _model_names(state, prefixes) for reference, prefixes in wanted.items()}
    _refuse_overlap(state, names)
    chosen: Tensors = {}
    for reference, prefixes in wanted.items():
        fetch_run(
            Settings({}, Path.cwd()), context.runs_dir(), os.fspath(reference), _print_message
        )
        run, checkpoint = select(context.runs_dir(), os.fspath(reference))
        with materialized(run, checkpoint) as path:
            saved = _find_state_dict(_read_weights(path, checkpoint), names[reference])
        chosen |= _match_tensors(reference, saved, state, prefixes)
    model.load_state_dict(chosen, strict=False)
    return names


def _print_message(message: str) -> None:
    print(guard_message(message), file=sys.stderr)


def _normalize_prefixes(reference: str, prefixes: str | Iterable[str]) -> list[str]:
    given = [prefixes] if isinstance(prefixes, str) else list(prefixes)
    if not given:
        raise UsageError(f'no prefix is given for {reference}; [""] takes all of it')
    return [_unwrap(prefix.rstrip(".") + ".").rstrip(".") for prefix in given]


def _model_names(state: Tensors, prefixes: list[str]) -> list[str]:
    """The names of the model's tensors under `prefixes`, each of which must match some."""
    for prefix in prefixes:
        if not _under(state, [prefix]):
            raise UsageError(
                f"the model has nothing under {prefix!r}; it has {_top_level_names(state)}"
            )
    return _under(state, prefixes)


def _refuse_overlap(state: Tensors, names: dict[str, list[str]]) -> None:
    suppliers: dict[int, str] = {}  # by tensor, which two names share if they are tied
    for reference, listed in names.items():
        for name in listed:
            if (other := suppliers.setdefault(id(state[name]), reference)) != reference:
                raise UsageError(f"{name} would come from both {other} and {reference}")


def _match_tensors(reference: str, saved: Tensors, state: Tensors, prefixes: list[str]) -> Tensors:
    """The saved value of each model tensor under `prefixes`. Raises GuardError on a mismatch."""
    from torch.nn.parameter import is_lazy

    # safetensors keeps tied weights under one of their names only.
    by_tensor = {id(state[name]): saved[_unwrap(name)] for name in state if _unwrap(name) in saved}
    chosen = {
        name: saved.get(_unwrap(name), by_tensor[id(state[name])])
        for name in _under(state, prefixes)
        if id(state[name]) in by_tensor
    }
    for prefix in prefixes:
        if not _under(chosen, [prefix]):
            raise GuardError(
                f"{reference} has nothing for {prefix!r}; it has {_top_level_names(saved)}"
            )
    if missing := [name for name in _under(state, prefixes) if name not in chosen]:
        raise GuardError(f"{reference} lacks {first_few(missing)}")
    if extra := sorted(set(_under(saved, prefixes)) - set(map(_unwrap, state))):
        raise GuardError(f"{reference} has {first_few(extra)}, which the model lacks")
    for name, tensor in chosen.items():
        if not is_lazy(state[name]) and tensor.shape != state[name].shape:
            saved_shape, model_shape = list(tensor.shape), list(state[name].shape)
            raise GuardError(
                f"{name} has the shape {saved_shape} in {reference}, but {model_shape} here"
            )
    return chosen


def _read_weights(path: Path, checkpoint: Checkpoint) -> Tensors:
    files = [path]
    if checkpoint.files is not None:
        members = [f.path for f in checkpoint.files if not _NOT_WEIGHTS.search(f.path)]
        if checkpoint.entry and "-of-" not in checkpoint.entry:
            # Files saved side by side are different models, or ranks, whose tensors share names.
            members = [checkpoint.entry] if checkpoint.entry in members else members
            members = sorted(members, key=lambda name: ("model" not in name, len(name)))[:1]
        safe = [path / name for name in members if name.endswith(".safetensors")]
        files = safe or [path / name for name in members if name.endswith(_TORCH_SUFFIXES)]
    if not files:
        raise GuardError(f"{checkpoint.path} has no weights in a torch.save or safetensors file")
    return {name: tensor for file in files for name, tensor in _flatten(_models(_load(file)), "")}


def _models(saved: Any) -> Any:
    """Of a plain loop's snapshot, its one model, or else all of them by their variables' names."""
    if not (isinstance(saved, dict) and saved.keys() == {WEIGHTS_KEY, "loop_state"}):
        return saved
    models = saved[WEIGHTS_KEY]
    return next(iter(models.values())) if len(models) == 1 else models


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


def _flatten(saved: Any, prefix: str) -> Iterator[tuple[str, "Tensor"]]:
    import torch

    for key, value in saved.items() if isinstance(saved, Mapping) else ():
        if torch.is_tensor(value):
            yield _unwrap(f"{prefix}{key}"), value
        else:
            yield from _flatten(value, f"{prefix}{key}.")


def _find_state_dict(saved: Tensors, names: list[str]) -> Tensors:
    """The nested part of a checkpoint that has the most of `names`, or else the likeliest."""
    parts = [
        {key.removeprefix(root): tensor for key, tensor in saved.items() if key.startswith(root)}
        for root in _NESTINGS
    ]
    best = max(parts, key=lambda part: sum(_unwrap(name) in part for name in names))
    if any(_unwrap(name) in best for name in names):
        return best
    return next(filter(None, parts[1:]), saved)


def _unwrap(name: str) -> str:
    """A tensor's name without the parts that wrapper modules add."""
    return _WRAPPERS.sub("", name)


def _under(names: Iterable[str], prefixes: list[str]) -> list[str]:
    """The names under a prefix: `layers.1` matches `layers.1.weight`, not `layers.10.weight`."""
    starts = tuple(f"{prefix}." if prefix else "" for prefix in prefixes)
    return [name for name in names if f"{_unwrap(name)}.".startswith(starts)]


def _top_level_names(names: Iterable[str]) -> str:
    top_level = dict.fromkeys(_unwrap(name).partition(".")[0] for name in names)
    return first_few(list(top_level)) or "none"
