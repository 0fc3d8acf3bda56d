"""Which saves count as having NaN weights."""

import gzip
import itertools
import random
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.checkpoints.health import HealthCheck
from guard.formats.samples import sample_floats
from guard.runs.run import RunFolder

from support.checkpoint_files import pack_safetensors, stable_baselines_members

FINE, NAN, INF = (np.full(6, value, "<f4") for value in (0.5, np.nan, np.inf))
ONE_NAN = np.r_[FINE[:5], NAN[:1]]
MASK = np.r_[FINE[:2], -INF[:4]]
MODEL = {f"layers.{n}.weight": FINE for n in range(3)}
# From Keras 3.16's save_weights: ten Dense(2) layers and Adam. Weight tensor N is filled with N.
KERAS_WEIGHTS = gzip.decompress(Path(__file__).with_name("keras.weights.h5.gz").read_bytes())


@pytest.fixture
def judge(tmp_path):
    """Judges files as the run's next save, each time as a new attempt's tracker would."""
    times = itertools.count(1)

    def judge(*paths, saved_ns=None):
        return HealthCheck(RunFolder(tmp_path)).check(map(str, paths), saved_ns or next(times))

    return judge


@pytest.fixture
def save(tmp_path):
    def save(arrays, name="ckpt.safetensors"):
        tensors = {
            key: (f"F{8 * array.itemsize}", array.shape, array.tobytes())
            for key, array in arrays.items()
        }
        (tmp_path / name).write_bytes(pack_safetensors(tensors))
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("arrays", "finite", "warns"),
    [
        (MODEL, True, False),
        (dict.fromkeys(MODEL, NAN), False, True),
        (dict.fromkeys(MODEL, INF), False, True),
        (dict.fromkeys(MODEL, -INF), False, True),
        (dict.fromkeys(MODEL, ONE_NAN), False, True),
        ({"a": NAN, "b": NAN, "c": FINE}, False, True),
        (MODEL | {"layers.0.weight": NAN}, True, True),
        ({"fc.weight": FINE, "unused": NAN, "spare": NAN}, True, True),
        ({"fc.weight": FINE, "0.attn.bias": MASK, "1.attn.bias": MASK}, True, True),
        ({"a": FINE, "best": INF[:1], "worst": INF[:1].reshape(())}, True, True),
        ({"a": FINE, "optimizer.a.weight": NAN, "state.0.square_avg": NAN}, True, True),
        (MODEL | {"callbacks.ModelCheckpoint.kth_value": INF[:1].reshape(())}, True, False),
        ({"features": ONE_NAN}, True, True),
        ({"val_losses": NAN}, None, True),
        ({"state.0.exp_avg": FINE}, None, False),
    ],
)
def test_a_first_save_is_not_finite_only_if_most_of_its_weights_are_not(
    judge, save, arrays, finite, warns
):
    health = judge(save(arrays))
    assert (health.finite, bool(health.problem)) == (finite, warns)


def test_one_weight_that_was_finite_is_enough_until_it_is_finite_again(judge, save):
    assert judge(save(MODEL)).finite
    for _ in range(2):
        health = judge(save(MODEL | {"layers.1.weight": ONE_NAN}))
        assert health == (False, "NaN or infinity in layers.1.weight, which was finite before")
    assert judge(save(MODEL)).finite


def test_a_weight_is_known_again_under_a_wrapper_and_in_another_type(judge, save):
    judge(save({f"model.module.{name}": array for name, array in MODEL.items()}))
    exported = MODEL | {"layers.1.weight": NAN.astype("<f2")}
    assert judge(save(exported, "final.safetensors")).finite is False


@pytest.mark.parametrize(("name", "finite"), [("model.norm.var", False), ("confusion", True)])
def test_what_lies_beside_the_model_is_no_weight(judge, save, name, finite):
    model = {f"model.{key}": array for key, array in MODEL.items()}
    judge(save(model | {name: FINE}))
    assert judge(save(model | {name: ONE_NAN})).finite is finite


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("unused", NAN, NAN),
        ("window", FINE, MASK),
        ("best", FINE[:1], INF[:1]),
        ("val_loss", FINE, ONE_NAN),
        ("class_iou", FINE, ONE_NAN),
        ("optimizer_state_dict.state.0.exp_avg_sq", FINE, INF),
        ("grown", FINE[:4], ONE_NAN),
    ],
)
def test_other_nan_in_a_later_save_only_warns(judge, save, name, before, after):
    judge(save(MODEL | {name: before}))
    health = judge(save(MODEL | {name: after}))
    assert health.finite
    assert name in health.problem


def test_only_an_earlier_save_shows_that_a_weight_was_finite(judge, save):
    judge(save(MODEL | {"cache": FINE}), saved_ns=20)
    assert judge(save(MODEL | {"cache": NAN}), saved_ns=10).finite


def test_a_buffer_that_only_one_rank_uses_has_not_turned_nan(judge, save):
    ranks = [save(MODEL | {"cache": FINE}, "0.safetensors"), save(MODEL | {"cache": NAN})]
    assert [judge(*ranks).finite for _ in range(2)] == [True, True]


@pytest.mark.parametrize("container", ["<f2", "<f4"])
def test_packed_weights_in_a_float_container_only_warn(judge, save, container):
    judge(save({name: np.zeros(16384, "u1").view(container) for name in MODEL}))
    packed = {
        name: np.frombuffer(random.Random(name).randbytes(16384), container) for name in MODEL
    }
    assert all(np.isnan(array).any() for array in packed.values())
    health = judge(save(packed))
    assert health.finite
    assert health.problem


@pytest.mark.parametrize("part", [slice(0, 1), slice(-1, None), slice(400_000, 600_000)])
def test_a_large_tensor_is_sampled_from_end_to_end(judge, save, part):
    weight = np.ones(1_000_000, "<f4")
    weight[part] = np.nan
    assert judge(path := save({"weight": weight})).finite is False
    assert [len(sample.data) for sample in sample_floats(path)] == [32768]


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8"])
def test_numpy_archives_are_judged(judge, tmp_path, savez, dtype):
    weight = np.random.default_rng(0).normal(size=(200, 200)).astype(dtype)
    weight[0, 0] = np.finfo(dtype).max
    savez(tmp_path / "a.npz", weight, np.arange(9))
    assert judge(tmp_path / "a.npz") == (True, None)
    savez(tmp_path / "a.npz", weight * np.nan, np.arange(9))
    assert judge(tmp_path / "a.npz").finite is False
    savez(tmp_path / "predictions.npz", weight * np.nan)
    assert judge(tmp_path / "predictions.npz").finite is None


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("format", ["zip", "legacy", "distcp", "stable-baselines3"])
@pytest.mark.slow
def test_what_torch_saves_is_judged(judge, tmp_path, format, dtype):
    import torch
    from torch.distributed import checkpoint

    def saved(state):
        if format == "distcp":
            with warnings.catch_warnings(action="ignore"):
                checkpoint.save(state, checkpoint_id=tmp_path, no_dist=True)
            return tmp_path / "__0_0.distcp"
        torch.save(
            state, path := tmp_path / "a.pt", _use_new_zipfile_serialization=format != "legacy"
        )
        if format == "stable-baselines3":
            members = stable_baselines_members(policy=path.read_bytes())
            with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, data)
        return path

    flat = torch.ones(40, dtype=getattr(torch, dtype))
    flat[0], flat[30:] = torch.finfo(flat.dtype).max, torch.nan  # no tensor views the NaN
    model = {f"{n}.weight": flat[10 * n : 10 * n + 10].view(2, 5) for n in range(3)}
    assert judge(saved({"model": model, "best": torch.inf})) == (True, None)
    model["1.weight"][1, 4] *= torch.nan
    health = judge(saved({"model": model}))
    assert health.finite is False
    assert "model.1.weight" in health.problem


@pytest.mark.parametrize("data", [b"", b"GGUF" + bytes(99), b"PK\x03\x04", b"\x80\x04N."])
def test_a_file_whose_weights_cannot_be_found_is_unknown(judge, tmp_path, data):
    (tmp_path / "a.pt").write_bytes(data)
    assert judge(tmp_path / "a.pt") == (None, None)


def test_keras_weights_are_judged_alone_and_inside_a_keras_archive(judge, tmp_path):
    (path := tmp_path / "a.weights.h5").write_bytes(KERAS_WEIGHTS)
    weights = [sample for sample in sample_floats(path) if sample.name.startswith("layers.")]
    assert sorted(np.frombuffer(sample.data, "<f4")[0] for sample in weights) == [*range(1, 21)]
    assert judge(path) == (True, None)
    damaged = KERAS_WEIGHTS.replace(np.full(4, 3, "<f4").tobytes(), NAN[:4].tobytes())
    with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
        archive.writestr("model.weights.h5", damaged)
    assert "layers.dense_1.vars.0, which was finite" in judge(tmp_path / "a.keras").problem


@settings(max_examples=60, deadline=None)
@given(damage=st.dictionaries(st.integers(8, 20_000), st.integers(0, 255), max_size=60))
def test_damage_to_an_hdf5_file_raises_nothing(tmp_path_factory, damage):
    data = bytearray(KERAS_WEIGHTS)
    for at, byte in damage.items():
        data[at] = byte
    (path := tmp_path_factory.getbasetemp() / "damaged.h5").write_bytes(data)
    assert all(sample.data for sample in sample_floats(path))
