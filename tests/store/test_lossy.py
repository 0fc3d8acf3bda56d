import io
import zipfile

import numpy as np
import pytest

from guard.core.errors import UsageError
from guard.formats.inspect import find_tensors
from guard.store import UnsavedError, spectrum

from support.checkpoint_files import pack_safetensors
from support.stores import model_bytes, save, sha256, stored_bytes, trained


def arrays(data):
    return {
        t.name: np.frombuffer(data, "<f4", t.size_bytes // 4, t.offset)
        for t in find_tensors(io.BytesIO(data))
    }


def add_lossy(store, path, values, fraction=0.1):
    data = pack_safetensors({"w": ("F32", [len(values)], values.astype("<f4").tobytes())})
    (added,) = store.add(save(path, data), sparsify=fraction)
    return added, arrays(stored_bytes(store, added.file.sha256))["w"]


def test_the_largest_changes_since_the_base_are_kept_and_the_error_is_as_reported(store, home):
    store.add(save(home / "m.pt", model_bytes(0)))
    (added,) = store.add(save(home / "m.pt", model_bytes(1)), sparsify=0.1)
    got = arrays(stored_bytes(store, added.file.sha256))["head"]
    before, exact = trained(0), trained(1)
    kept = got != before
    assert kept.sum() == 2000 and (got[kept] == exact[kept]).all()
    assert abs(exact - before)[kept].min() >= abs(exact - before)[~kept].max()
    (loss,) = added.losses  # the frozen tensor is in the store already
    assert (loss.name, loss.method) == ("head", "difference")
    assert loss.relative_error == pytest.approx(
        np.linalg.norm(got - exact) / np.linalg.norm(exact), 1e-4
    )
    assert loss.max_error == pytest.approx(abs(got - exact).max())
    assert added.written_bytes < 0.1 * exact.nbytes


def test_a_smooth_tensor_with_spikes_needs_no_base(store, home):
    values = np.sin(np.arange(300_001) / 50)
    values[::5000] = 9
    added, got = add_lossy(store, home / "m.pt", values)
    assert added.losses[0].method == "spectrum"
    assert np.linalg.norm(got - values) < 0.05 * np.linalg.norm(values)
    size = store.size()
    assert size.sparsified_bytes == pytest.approx(0.1 * size.deduplicated_bytes, 0.01)
    assert size.compressed_bytes < 0.15 * size.original_bytes


def test_a_long_series_never_falls_back_on_the_spectrum(store, home):
    store.add(save(home / "m.pt", model_bytes(0)))
    for step in range(1, 8):
        (added,) = store.add(save(home / "m.pt", model_bytes(step)), sparsify=0.2)
        assert added.losses[0].relative_error < 1e-4
    assert store.fsck().damage == []


def test_a_variance_never_turns_negative(store, home):
    assert add_lossy(store, home / "m.pt", trained(0) ** 4)[1].min() >= 0


def test_a_block_with_a_nan_is_kept_exactly(store, home):
    values = trained(0)
    values[7] = np.nan
    added, got = add_lossy(store, home / "m.pt", values)
    assert (added.file.lossy_of, got.tobytes()) == (None, values.tobytes())


def test_the_original_of_a_lossy_version_does_not_count_as_saved(store, home):
    (added,) = store.add(save(home / "m.pt", model_bytes(0)), sparsify=0.1)
    commit = store.commit("lossy")
    assert added.file.lossy_of == sha256(model_bytes(0))
    assert [file.state for file in store.status()] == ["clean"]
    with pytest.raises(UnsavedError):
        store.checkout(commit.id)
    assert store.add("m.pt", sparsify=0.1)[0].file == added.file
    assert store.add("m.pt")[0].file.sha256 == sha256(model_bytes(0))


@pytest.mark.slow
def test_torch_opens_a_lossy_version_in_which_only_the_chosen_floats_changed(store, home):
    import torch

    weight = torch.from_numpy(trained(0))
    chosen = {f"opt.{name}": weight.to(getattr(torch, name)) * 2 for name in spectrum.FLOATS}
    spared = {"weight": weight, "opt.counts": torch.arange(5000), "opt.small": torch.rand(9)}
    torch.save(chosen | spared, "m.pt")
    (added,) = store.add("m.pt", sparsify=0.5, only="opt.*")
    (restored,) = store.checkout(added.file.sha256, to="lossy.pt")
    loaded = torch.load("lossy.pt")
    assert restored.lossy and zipfile.ZipFile("lossy.pt").testzip() is None
    assert all(torch.equal(loaded[name], tensor) for name, tensor in spared.items())
    errors = {
        name: float((loaded[name].double() - t.double()).norm() / t.double().norm())
        for name, t in chosen.items()
    }
    assert {loss.name: loss.relative_error for loss in added.losses} == pytest.approx(errors)
    assert 0 < max(errors.values()) < 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"sparsify": 0},
        {"sparsify": 10},
        {"sparsify": float("nan")},
        {"sparsify": 0.1, "whole": True},
        {"sparsify": 0.1, "only": "typo*"},
    ],
)
def test_a_request_that_makes_no_sense_stores_nothing(store, home, options):
    with pytest.raises(UsageError, match="sparsify"):
        store.add(save(home / "m.pt", model_bytes(0)), **options)
    assert not store.path.exists()
