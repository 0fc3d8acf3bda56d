import io
import json
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.formats.base import MAX_HEADER_BYTES, MAX_PICKLE_OPCODES
from guard.formats.inspect import find_tensors, inspect_file

from support.checkpoint_files import (
    pack_torch,
    safetensors_bytes,
    stable_baselines_members,
    torch_bytes,
)


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def members(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {name: archive.read(name) for name in archive.namelist()}


def hdf5(flags=0):
    addresses = struct.pack("<4Q", 0, 2**64 - 1, 200, 48)  # base, extension, end, root
    return (b"\x89HDF\r\n\x1a\n" + bytes([3, 8, 8, flags]) + addresses).ljust(200, b"\1")


WHOLE = {
    "a.pt": torch_bytes(step=7, optimizer=True, size_bytes=32),
    "a.safetensors": safetensors_bytes(step=7, optimizer=True, size_bytes=32),
    "a.pkl": pickle.dumps({"step": 7, "data": [b"x" * 50, 1.5, {1, 2}]}),
    "a.json": json.dumps({"global_step": 7, "log": [{"loss": 1.5e-7, "ok": True}, "é"]}).encode(),
    "a.npz": zipped({"w.npy": bytes(100)}, zipfile.ZIP_DEFLATED),
    "a.h5": hdf5(),
}


@pytest.fixture(scope="module")
def inspect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def inspect(name, data):
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_bytes(data)
        return inspect_file(folder / name)

    return inspect


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_file_is_intact_and_every_truncation_of_it_is_torn(inspect, name):
    data = WHOLE[name]
    assert inspect(name, data).state == "intact"
    assert [n for n in range(len(data)) if inspect(name, data[:n]).state != "torn"] == []


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_format_is_known_by_its_content_whatever_its_name(inspect, name):
    found = inspect("model.tmp", WHOLE[name])
    assert (found.state, found.step, found.has_optimizer) == ("intact", 7, True)


@pytest.mark.parametrize(
    ("name", "data", "state"),
    [
        ("tokens.bin", b"\x80\x02" + bytes(range(100)), "unchecked"),
        ("zeros.bin", bytes(100), "unchecked"),
        ("empty.bin", b"", "torn"),
        ("empty.txt", b"", "unchecked"),
        ("zeros.PT", bytes(100), "torn"),
        ("lines.json", b"{}\n{}\n", "unchecked"),
        ("windows.json", b'\xef\xbb\xbf{"loss": NaN,\r\n "best": -Infinity}\r\n', "intact"),
        ("open.h5", hdf5(flags=1), "torn"),
        ("longer.pt", WHOLE["a.pt"] + b"left over", "torn"),
        ("longer.safetensors", WHOLE["a.safetensors"] + b"left over", "torn"),
        ("deflated.pt", zipped(members(WHOLE["a.pt"]), zipfile.ZIP_DEFLATED), "unchecked"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_odd_files_are_judged_with_care(inspect, name, data, state):
    assert inspect(name, data).state == state


def test_a_valid_zip_that_lacks_a_storage_is_torn(inspect):
    kept = members(WHOLE["a.pt"])
    del kept["archive/data/1"]
    assert inspect("a.pt", zipped(kept)).problem == "storage 1 is missing from it"


@settings(max_examples=400)
@given(
    name=st.sampled_from(list(WHOLE)),
    damage=st.lists(st.tuples(st.integers(0, 9999), st.binary(min_size=1, max_size=8)), max_size=4),
)
@pytest.mark.slow
def test_random_damage_raises_nothing_and_costs_little_memory(inspect, name, damage):
    data = bytearray(WHOLE[name])
    for place, junk in damage:
        data[place % len(data) : place % len(data) + len(junk)] = junk
    tracemalloc.start()
    try:
        found = inspect(name, data)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
    assert found.state != "torn" or found.problem
    assert all(t.offset + t.size_bytes <= len(data) for t in find_tensors(io.BytesIO(data)))


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*b"(t)R}]suaebQN01\x81\x85\x86\x87\x88\x92\x93\x94"]), max_size=30)
)
def test_any_sequence_of_opcodes_gets_a_verdict(inspect, opcodes):
    found = inspect("a.pt", pack_torch(b"\x80\x02NNN" + bytes(opcodes) + b"."))
    assert (found.state == "intact") == (found.problem is None)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("deep.pt", lambda: pack_torch(b"\x80\x02)" + b"\x85" * 100_000 + b".")),
        ("long.pt", lambda: pack_torch(b"N" * MAX_PICKLE_OPCODES + b".")),
        ("deep.json", lambda: b"[" * 100_000 + b"]" * 100_000),
        ("big.safetensors", lambda: struct.pack("<Q", 2**24 + 2) + b"{}" + b" " * MAX_HEADER_BYTES),
    ],
)
def test_a_file_past_a_limit_is_unchecked_and_says_why(inspect, name, make):
    found = inspect(name, make())
    assert found.state == "unchecked"
    assert "limit" in found.problem or "nested" in found.problem


def test_a_pickle_that_doubles_at_each_level_is_walked_once(inspect):
    doubling = b"\x80\x02)" + b"q\x00h\x00\x86" * 90
    assert inspect("a.pt", pack_torch(b"}" + doubling + b"Ns" + doubling + b".")).state == "intact"


def test_a_pickle_is_never_run(inspect, tmp_path):
    target = str(tmp_path / "made").encode()
    call = b"\x80\x02cos\nmkdir\nX" + struct.pack("<I", len(target)) + target + b"\x85R."
    assert inspect("a.pt", pack_torch(call)).state == "intact"
    assert not (tmp_path / "made").exists()


def test_the_readers_import_nothing_heavy():
    code = "import sys; old = {*sys.modules}; import guard.formats.inspect"
    code += "; print(*sys.modules.keys() - old)"  # a .pth file may import anything
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "pickle", "zipfile"} & set(loaded)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(("lost_bytes", "state"), [(0, "intact"), (1, "torn"), (4000, "torn")])
def test_an_npz_that_was_closed_halfway_through_an_array_is_torn(
    tmp_path, compression, lost_bytes, state
):
    members = {}
    for name, array in {"text": np.array(["abc"]), "w": np.ones((20, 50), "f4")}.items():
        np.save(buffer := io.BytesIO(), array)
        members[f"{name}.npy"] = buffer.getvalue()
    members["w.npy"] = members["w.npy"][: -lost_bytes or None]
    (tmp_path / "m.npz").write_bytes(zipped(members, compression))
    assert inspect_file(tmp_path / "m.npz").state == state


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_an_npz_states_its_step_and_optimizer(tmp_path, savez):
    def inspect(**arrays):
        savez(tmp_path / "m.npz", weight=np.ones(3), **arrays)
        found = inspect_file(tmp_path / "m.npz")
        return found.step, found.epoch, found.has_optimizer

    assert inspect(optimizer_state={"pickled": 1}, step=4, epoch=0) == (4, 0, True)
    for setting in ("adam", b"adam"):
        assert inspect(optimizer=setting) == (None, None, False)
    for dtype in ("u2", ">i4", "f2", ">f8"):
        assert inspect(global_step=np.array(300, dtype)) == (300, None, False)
    for no_step in (-1, 0.5, np.nan, True, 4j, None, [4, 5]):
        assert inspect(step=no_step) == (None, None, False)


@pytest.mark.parametrize(
    ("top", "step", "epoch"),
    [
        ({"epoch": 3}, None, 3),
        ({"epoch": 0, "global_step": 40}, 40, 0),
        ({"epoch": 2.0, "iteration": 9}, 9, 2),
        ({"epoch": 0.37}, None, None),
        ({"epoch": -1}, None, None),
        ({"epochs": 90, "last_epoch": 500, "args": {"epoch": 90}}, None, None),
    ],
)
def test_an_epoch_is_read_beside_the_step_and_never_as_one(inspect, top, step, epoch):
    metadata = {key: str(value).removesuffix(".0") for key, value in top.items()}
    header = json.dumps({"__metadata__": metadata}).encode()
    files = {
        "a.pt": pack_torch(pickle.dumps(top, 2)),
        "a.pkl": pickle.dumps(top),
        "a.json": json.dumps(top).encode(),
        "a.safetensors": struct.pack("<Q", len(header)) + header,
    }
    for name, data in files.items():
        found = inspect(name, data)
        assert (found.state, found.step, found.epoch) == ("intact", step, epoch), name


def test_the_counters_that_mmengine_and_fairseq_nest_are_found(inspect):
    mmengine = {"meta": {"iter": 500, "epoch": 2}}
    fairseq = {
        "optimizer_history": [{"num_updates": 100}, {"num_updates": 500}],
        "extra_state": {"train_iterator": {"epoch": 2}},
    }
    for top in (mmengine, fairseq):
        found = inspect("a.pt", pack_torch(pickle.dumps(top, 2)))
        assert (found.step, found.epoch) == (500, 2)


def test_a_stable_baselines_model_is_whole_only_with_all_its_members(inspect):
    parts = stable_baselines_members(step=4096)
    found = inspect("ppo.zip", zipped(parts))
    assert (found.state, found.format, found.step) == ("intact", "stable-baselines3", 4096)
    assert found.has_optimizer
    for count in range(1, len(parts)):
        assert inspect("ppo.zip", zipped(dict(list(parts.items())[:count]))).state == "torn"
    assert inspect("ppo.zip", zipped(parts | {"policy.pth": torch_bytes()[:-9]})).state == "torn"
    assert inspect("ppo.zip", zipped(parts, zipfile.ZIP_DEFLATED)).state == "unchecked"
    assert inspect("photos.zip", zipped({"data": "1,2", "a.pth": "x"})).format == "zip"
