"""The readers against files that torch and safetensors really wrote."""

import io
import warnings
import zipfile

import pytest

from guard.formats.base import DTYPES
from guard.formats.inspect import Inspection, find_tensors, inspect_distcp, inspect_file

from support.checkpoint_files import weights, write_safetensors, write_torch


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def training_state(torch):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 70}


def every_dtype(torch):
    names = [name for name, *_ in DTYPES if not name.startswith("q") and name != "complex32"]
    raw = torch.arange(96, dtype=torch.uint8) % 2
    return {name: raw.clone().view(getattr(torch, name)).view(2, -1) for name in names}


def rebuilt(torch, path):
    """Each tensor, built only from what `find_tensors` reports about it."""
    data = path.read_bytes()
    return {
        t.name: torch.tensor(list(data[t.offset : t.offset + t.size_bytes]), dtype=torch.uint8)
        .view(getattr(torch, t.dtype))
        .as_strided(t.shape, t.strides, t.storage_offset)
        for t in find_tensors(io.BytesIO(data))
    }


def described(state):
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in state.items()}


def test_the_torch_free_writers_make_files_that_torch_loads(torch, tmp_path):
    from safetensors.torch import load_file

    saved = torch.load(write_torch(tmp_path / "a.pt", step=5, optimizer=True))
    assert saved["step"] == 5
    assert saved["model"]["weight"].numpy().tobytes() == weights(1024, 0)
    loaded = load_file(write_safetensors(tmp_path / "a.safetensors", step=5, optimizer=True))
    assert loaded["weight"].numpy().tobytes() == weights(1024, 0)


@pytest.mark.parametrize("format", ["torch-zip", "torch-legacy"])
def test_a_training_state_is_intact_and_every_truncation_of_it_is_torn(
    torch, training_state, tmp_path, format
):
    path = tmp_path / "ckpt.pt"
    torch.save(training_state, path, _use_new_zipfile_serialization=format == "torch-zip")
    assert inspect_file(path) == Inspection("intact", None, format, 70, True, True)
    with path.open("r+b") as file:
        for size in reversed(range(path.stat().st_size)):
            file.truncate(size)
            assert inspect_file(path).state == "torn", size


def test_the_optimizers_own_step_is_not_the_checkpoints(torch, training_state, tmp_path):
    torch.save(training_state["optimizer"], tmp_path / "optimizer.pt")
    found = inspect_file(tmp_path / "optimizer.pt")
    assert (found.step, found.has_optimizer) == (None, True)


def test_an_optimizer_that_is_only_named_is_no_optimizer_state(torch, tmp_path):
    torch.save({"w": torch.ones(2), "optimizer": None, "args": {"optim": "sgd"}}, tmp_path / "a.pt")
    assert not inspect_file(tmp_path / "a.pt").has_optimizer


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_of_every_dtype_and_view_are_found(torch, tmp_path, zipped, protocol):
    grid = torch.arange(12.0).view(3, 4)
    state = every_dtype(torch) | {"grid": grid, "tied": grid, "view": grid.T[1:], "one": grid[1, 1]}
    torch.save(
        state, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    assert described(rebuilt(torch, tmp_path / "a.pt")) == described(state)


def test_tensors_of_every_dtype_are_found_in_safetensors(torch, tmp_path):
    from safetensors.torch import save_file

    shared = {name for name, theirs, *_ in DTYPES if theirs}
    state = {name: tensor for name, tensor in every_dtype(torch).items() if name in shared}
    save_file(state, tmp_path / "a.safetensors", {"global_step": "12"})
    assert described(rebuilt(torch, tmp_path / "a.safetensors")) == described(state)
    assert inspect_file(tmp_path / "a.safetensors").step == 12


def test_a_pickled_module_has_the_names_of_its_state_dict(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    torch.save(model, tmp_path / "a.pt")
    assert described(rebuilt(torch, tmp_path / "a.pt")) == described(model.state_dict())


def test_unusual_things_that_torch_saves_are_intact(torch, tmp_path):
    import numpy

    with warnings.catch_warnings(action="ignore"):
        state = {
            "sparse": torch.eye(3).to_sparse(),
            "quantized": torch.quantize_per_tensor(torch.ones(8), 0.1, 0, torch.quint4x2),
            "empty": torch.empty(0, 3),
            "meta": torch.empty(3, device="meta"),
            "rng": numpy.random.RandomState(0).get_state(),
            (1, 2): {frozenset([1]), 2**80, b"bytes", "x" * 5000},
        }
        torch.save(state, tmp_path / "a.pt")
        torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "script.pt")
    assert [inspect_file(path).state for path in tmp_path.iterdir()] == ["intact"] * 2


def test_the_valid_zip_that_a_failed_save_leaves_is_torn(torch, tmp_path):
    with pytest.raises(AttributeError):
        torch.save({"w": torch.ones(2), "f": lambda: 0}, tmp_path / "a.pt")
    assert zipfile.is_zipfile(tmp_path / "a.pt")
    assert inspect_file(tmp_path / "a.pt").state == "torn"


def test_a_distributed_checkpoint_is_judged_against_its_metadata(training_state, tmp_path):
    from torch.distributed.checkpoint import save

    with warnings.catch_warnings(action="ignore"):
        save(training_state, checkpoint_id=tmp_path, no_dist=True)
    shard = tmp_path / "__0_0.distcp"
    data = shard.read_bytes()
    assert inspect_distcp(tmp_path) == Inspection("intact", None, "distcp", 70, True, True)
    assert inspect_file(shard).state == "intact"
    assert [t.shape for t in find_tensors(io.BytesIO(data))].count((2, 3)) == 3

    shard.write_bytes(data[: data.index(b"PK\x05\x06") + 22])  # just after its first archive
    assert (inspect_distcp(tmp_path).state, inspect_file(shard).state) == ("torn", "torn")
    shard.write_bytes(data)
    (tmp_path / ".metadata").unlink()
    assert (inspect_distcp(tmp_path).state, inspect_file(shard).state) == ("torn", "unchecked")


def test_a_distributed_checkpoint_with_metadata_for_each_rank_needs_every_ranks(
    training_state, tmp_path
):
    from torch.distributed.checkpoint import FileSystemWriter, save

    def save_as(rank, step):
        class Writer(FileSystemWriter):
            def set_up_storage_writer(self, *args, **kwargs):
                super().set_up_storage_writer(*args, **kwargs | {"rank": rank})

        state = training_state | {"step": step, "epoch": 2}
        with warnings.catch_warnings(action="ignore"):
            save(state, storage_writer=Writer(tmp_path), no_dist=True, use_collectives=False)

    save_as(1, 70)
    assert "no __0.metadata" in inspect_distcp(tmp_path).problem
    save_as(0, 70)
    assert inspect_distcp(tmp_path) == Inspection("intact", None, "distcp", 70, True, True, 2)
    assert inspect_file(tmp_path / "__1_0.distcp").state == "intact"
    save_as(0, 80)
    assert "different steps, 70 and 80" in inspect_distcp(tmp_path).problem
    (tmp_path / "__1.metadata").unlink()
    assert "no __1.metadata" in inspect_distcp(tmp_path).problem
