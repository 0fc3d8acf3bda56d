import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.core.progress import no_progress
from guard.verify.compare import compare
from guard.verify.fields import FieldFilter
from guard.verify.sides import side_of_path

from support.checkpoint_files import pack_safetensors

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "complex64", "complex128", *FLOAT8),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
]


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def saved(torch, tmp_path_factory):
    """Compare two objects as torch saves them."""
    folder = tmp_path_factory.mktemp("saved")

    def save_and_compare(a, b, fields=None, **options):
        torch.save(a, folder / "a.pt", **options)
        torch.save(b, folder / "b.pt", **options)
        return compared(folder / "a.pt", folder / "b.pt", fields)

    return save_and_compare


def compared(a, b, fields=None):
    sides = (side_of_path(path, no_progress) for path in (a, b))
    return compare(*sides, fields or FieldFilter(), no_progress).checkpoints[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_difference_is_measured_in_the_tensors_own_type(torch, saved, dtype):
    a, b = (torch.tensor(v).to(getattr(torch, dtype)) for v in ([1, 2, 16, 4], [1, 8, 8, 4]))
    assert saved({"w": a}, {"w": a.clone()}).outcome == "identical_tensors"
    (found,) = saved({"w": a}, {"w": b}).tensors
    assert (found.elements, found.differing_elements, found.max_abs_difference) == (4, 2, 8)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_code_is_read_as_torch_reads_it(torch, saved, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    for start in range(0, 256, 16):
        a, b = ({str(i): codes[i - back] for i in range(start, start + 16)} for back in (0, 3))
        found = [tensor.max_abs_difference for tensor in saved(a, b).tensors]
        gaps = [(a[name].double() - b[name].double()).abs() for name in a]
        assert found == [gap.item() if gap.isfinite() else None for gap in gaps]


def test_bits_decide_so_a_nan_is_itself_and_zero_has_a_sign(torch, saved):
    nan = float("nan")
    a = {"same": torch.tensor([nan]), "nan": torch.tensor([nan, 1]), "zero": torch.tensor(0.0)}
    b = {"same": torch.tensor([nan]), "nan": torch.tensor([5, 1.5]), "zero": torch.tensor(-0.0)}
    a |= {"wide": torch.tensor([-(2**63)]), "flag": torch.tensor([True]), "no": torch.ones(0, 3)}
    b |= {"wide": torch.tensor([2**63 - 1]), "flag": torch.tensor([False]), "no": torch.ones(0, 3)}
    found = {t.name: (t.non_finite_elements, t.max_abs_difference) for t in saved(a, b).tensors}
    assert found == {"nan": (1, 0.5), "zero": (0, 0), "wide": (0, 2**64 - 1), "flag": (0, 1)}


@settings(max_examples=20)
@given(st.permutations(range(3)), st.tuples(*[st.integers(1, 40)] * 3), st.integers(0, 3))
def test_a_view_is_compared_by_what_it_shows(torch, saved, order, strides, start):
    storage = torch.arange(50 * 60 * 70, dtype=torch.int32).view(50, 60, 70)
    view = storage[tuple(slice(start, None, stride) for stride in strides)].permute(order)
    copy = view.clone(memory_format=torch.contiguous_format)
    assert saved(view, copy).outcome == "identical_tensors"
    copy[-1, -1, -1] += 7
    (found,) = saved(view, copy).tensors
    assert (found.differing_elements, found.max_abs_difference) == (1, 7)


def test_tensors_of_many_tiles_are_compared_whole_in_any_layout(torch, saved):
    weight = torch.arange(900 * 1100, dtype=torch.float32).view(900, 1100)
    other = weight.t().contiguous().t()
    other[::100, ::100] += 1
    a = {"embed": weight, "head": weight, "spread": torch.ones(1).expand(600, 600)}
    b = {"embed": other, "head": weight + (other - weight) * 2, "spread": torch.ones(600, 600)}
    found = [(t.name, t.differing_elements, t.max_abs_difference) for t in saved(a, b).tensors]
    assert found == [("embed", 99, 1), ("head", 99, 2)]


def test_tensors_that_cannot_be_set_side_by_side_say_why(torch, saved):
    a = {"shape": torch.ones(2), "type": torch.ones(1), "old": torch.ones(1)}
    b = {"shape": torch.ones(3), "type": torch.ones(1).half(), "new": torch.ones(1)}
    assert [t.problem for t in saved(a, b).tensors] == [
        "float32[2] against float32[3]",
        "float32[1] against float16[1]",
        "only in the first",
        "only in the second",
    ]


@pytest.mark.parametrize("zipped", [True, False])
def test_the_step_counts_and_other_values_are_only_shown(torch, saved, zipped):
    a = {"w": torch.ones(2), "step": 5, "args": Namespace(out="a"), "best": float("nan")}
    options = {"_use_new_zipfile_serialization": zipped}
    moved = saved(a, a | {"args": Namespace(out="b")}, **options)
    assert moved.outcome == "identical_tensors"
    assert [(v.field, v.a, v.b) for v in moved.values] == [("values.args.out", "a", "b")]
    assert saved(a, a | {"step": 6}, **options).outcome == "different"
    strict = FieldFilter(match=["values"])
    assert saved(a, a | {"args": Namespace(out="b")}, strict, **options).outcome == "different"


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_arrays_inside_a_pickle_count_as_tensors(torch, saved, protocol):
    array = np.zeros(10_000)
    a = {"w": torch.ones(2), "ema": array}
    assert saved(a, a, pickle_protocol=protocol).outcome == "identical_tensors"
    changed = a | {"ema": np.append(array[1:], 1)}
    assert [t.name for t in saved(a, changed, pickle_protocol=protocol).tensors] == ["ema"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_quantized_tensors_differ_by_their_scales_too(torch, saved):
    def quantized(scale):
        scales, zeros = torch.full((2,), scale), torch.zeros(2, dtype=torch.long)
        return [
            torch.quantize_per_tensor(torch.zeros(2), scale, 0, torch.qint8),
            torch.quantize_per_channel(torch.zeros(2, 2), scales, zeros, 0, torch.qint8),
        ]

    for a, b in zip(quantized(0.5), quantized(0.25), strict=True):
        assert saved({"w": a}, {"w": a}).outcome == "identical_tensors"
        assert saved({"w": a}, {"w": b}).outcome == "different"


def test_ignoring_every_tensor_is_not_agreement(torch, saved):
    a, b = ({"w": torch.ones(1), "rng": torch.tensor(n)} for n in (1, 2))
    assert saved(a, b, FieldFilter(ignore=["tensors.rng"])).outcome == "identical_tensors"
    assert saved(a, b, FieldFilter(match=["tensors.typo"])).outcome == "undecided"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_distributed_checkpoints_tensors_go_by_their_names(torch, tmp_path):
    from torch.distributed.checkpoint import save

    for name, bias in (("a", 0.0), ("same", 0.0), ("b", 0.5)):
        state = {"model": {"weight": torch.ones(4), "bias": torch.tensor([bias])}, "step": 3}
        save(state, checkpoint_id=tmp_path / name, no_dist=True)
    assert compared(tmp_path / "a", tmp_path / "same").outcome == "identical_tensors"
    (found,) = compared(tmp_path / "a", tmp_path / "b").tensors
    assert (found.name, found.file, found.max_abs_difference) == ("model.bias", "__0_0.distcp", 0.5)


def test_elements_of_an_unknown_type_are_compared_as_bytes(tmp_path):
    for name, data in (("a", b"\1\2"), ("b", b"\1\3")):
        (tmp_path / name).write_bytes(pack_safetensors({"w": ("F4", [4], data)}))
    assert compared(tmp_path / "a", tmp_path / "b").tensors[0].differing_elements == 1


def test_memory_does_not_grow_with_the_tensors_and_torch_is_not_imported(tmp_path):
    probe = """
import re, sys
from guard.cli.main import guard
guard.main(["diff", "a", "b", "--json"], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
assert "torch" not in sys.modules
"""

    def peak_kib(count):
        header = json.dumps(
            {"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}}
        )
        for name in "ab":
            with (tmp_path / name).open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header.encode())
                file.seek(4 * count - 1, 1)
                file.write(name.encode())
        command = [sys.executable, "-c", probe]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
        assert json.loads(done.stdout)["first_difference"]["tensors"][0]["differing_elements"] == 1
        return int(done.stderr)

    assert peak_kib(32 << 20) - peak_kib(1 << 20) < 16 << 10


def test_folders_with_no_tensors_are_not_called_identical_in_them(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "trees.json").write_text(json.dumps([name]))
    assert compared(tmp_path / "a", tmp_path / "b").outcome == "undecided"
