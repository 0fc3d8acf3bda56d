import argparse

import pytest

import guard

from support.records import add_checkpoint, make_run


def model(fill, width=2):
    import torch
    from torch import nn

    parts = {"encoder": nn.Linear(2, 2), "encoder2": nn.Linear(2, 2), "head": nn.Linear(2, width)}
    built = nn.ModuleDict(parts)
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.fill_(fill)
    return built


def fills(built):
    return {name: part.weight[0, 0].item() for name, part in built.items()}


def saved_run(project, name, *states):
    run = make_run(project, name)
    for step, state in enumerate(states, 1):
        path = guard.save(state, run.output_dir / f"{step}.pt")
        add_checkpoint(run, path, path.read_bytes(), step=step)
    return run


def prefixed(prefix, built):
    return {prefix + name: tensor for name, tensor in built.state_dict().items()}


@pytest.mark.slow
def test_parts_come_from_the_runs_and_steps_that_are_named(inside):
    saved_run(inside, "a", model(1).state_dict(), model(2).state_dict())
    saved_run(inside, "b", model(3).state_dict(), model(4).state_dict())
    target = model(0)
    loaded = guard.load_modules(target, {"a@1": ["encoder"], "b": "head."})
    assert fills(target) == {"encoder": 1, "encoder2": 0, "head": 4}
    assert loaded == {"a@1": ["encoder.weight", "encoder.bias"], "b": ["head.weight", "head.bias"]}


@pytest.mark.parametrize(
    "nest",
    [
        lambda m: {"model": prefixed("module.", m), "ema": model(9).state_dict(), "step": 1},
        lambda m: {"model_state_dict": prefixed("_orig_mod.", m)},
        lambda m: {"state_dict": prefixed("model.", m)},
        lambda m: {name: part.state_dict() for name, part in m.items()},
    ],
)
def test_the_usual_nestings_and_wrappers_are_seen_through(inside, nest):
    import torch

    saved_run(inside, "a", nest(model(1)))
    target = model(0)
    guard.load_modules(torch.nn.DataParallel(target), {"a": [""]})
    assert set(fills(target).values()) == {1}


@pytest.mark.parametrize(
    ("prefixes", "state", "message"),
    [
        (["enc"], lambda: model(2).state_dict(), "the model has nothing under 'enc'; it has enc"),
        (["head"], lambda: {"model": prefixed("x.", model(2))}, "nothing for 'head'; it has x"),
        (["head"], lambda: model(2, 3).state_dict(), r"shape \[3, 2\] in b, but \[2, 2\] here"),
        (["head"], lambda: {"head.bias": model(2).head.bias}, "b lacks head.weight"),
        (["encoder.bias"], lambda: model(2).state_dict(), "from both a and b"),
        (["head"], lambda: {"args": argparse.Namespace()}, "weights_only=True"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_model_changes(inside, prefixes, state, message):
    saved_run(inside, "a", model(1).state_dict())
    saved_run(inside, "b", state())
    target = model(0)
    with pytest.raises(guard.GuardError, match=message):
        guard.load_modules(target, {"a": ["encoder"], "b": prefixes})
    assert set(fills(target).values()) == {0}


def test_a_checkpoint_that_has_changed_since_is_refused(inside):
    run = saved_run(inside, "a", model(1).state_dict())
    guard.save(model(2).state_dict(), run.output_dir / "1.pt")
    with pytest.raises(guard.GuardError, match="has changed"):
        guard.load_modules(model(0), {"a": ["head"]})


def test_a_folder_of_safetensors_supplies_a_tied_weight_under_either_name(inside):
    from safetensors.torch import save

    state = model(1).state_dict()
    del state["head.weight"]
    with guard.RunManifest("hub") as run:
        folder = inside.path / "checkpoint-5"
        inside.write("checkpoint-5/optimizer.txt", "not weights")
        (folder / "model.safetensors").write_bytes(save(state))
        run.record_artifact_hash(folder)
    target = model(0)
    target.head.weight = target.encoder.weight
    guard.load_modules(target, {"hub@5": ["head"]})
    assert fills(target) == {"encoder": 1, "encoder2": 0, "head": 1}
