"""Stored files come back bit for bit, and take no more space than expected."""

import io
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.formats.base import DTYPES
from guard.store import Store, codec
from guard.store.blocks import Arrangement, chain
from guard.store.records import BLOCK_BYTES
from guard.store.repository import Repository

from support.checkpoint_files import pack_safetensors, torch_bytes
from support.project import GUARD
from support.stores import block_files, model_bytes, save, sha256, stored_bytes, trained

WIDTHS = {theirs: size for _, theirs, _, size in DTYPES if theirs}


def nudged(data, width, spread, seed):
    """`data` with each element moved by up to `spread`, wrapping round."""
    values = np.frombuffer(data, f"<u{width}")
    steps = np.random.default_rng(seed).integers(-spread, spread + 1, len(values))
    return (values + steps.astype(values.dtype)).tobytes()


@settings(max_examples=200)
@given(
    dtype=st.sampled_from([None, *(name for name, *_ in DTYPES)]),
    count=st.sampled_from([1, 2, 7, 4097, 61_001]),
    spread=st.sampled_from([0, 1, 8, 300, 2**40]),
    compression=st.sampled_from(["none", "fast", "max"]),
    has_base=st.booleans(),
)
def test_any_bits_of_any_dtype_decode_to_themselves(dtype, count, spread, compression, has_base):
    width = codec.element_width(dtype)
    before = random.Random(count).randbytes(count * width)  # has every NaN and infinity
    data = nudged(before, width, spread, count)
    block = codec.encode(
        data, dtype, codec.BaseBlock(bytes(20), before) if has_base else None, compression
    )
    assert codec.decode(block, np.frombuffer(before, np.uint8)).tobytes() == data
    assert len(block.payload) <= len(data) + 4 * width


@pytest.mark.parametrize("way", list(Arrangement))
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_every_arrangement_of_a_difference_decodes(way, width):
    before = np.frombuffer(random.Random(0).randbytes(9001 * width), f"<u{width}")
    data = nudged(before, width, 9, 0)
    block = codec.encode_difference(np.frombuffer(data, before.dtype), before, bytes(20), way)
    assert codec.decode(block, before).tobytes() == data


tensor_sets = st.dictionaries(
    st.sampled_from("abc"),
    st.tuples(
        st.sampled_from(list(WIDTHS)), st.sampled_from([0, 3, 4096, 5000]), st.integers(0, 2)
    ),
)


@settings(max_examples=25)
@given(series=st.lists(tensor_sets, min_size=1, max_size=4), whole=st.booleans())
def test_versions_whose_tensors_come_go_and_change_shape_all_come_back(
    tmp_path_factory, series, whole
):
    folder = tmp_path_factory.mktemp("series")
    store, files = Store(folder / "guard-runs"), []
    for number, tensors in enumerate(series):
        made = {
            name: (
                dtype,
                [n],
                nudged(random.Random(n).randbytes(n * WIDTHS[dtype]), 1, spread, number),
            )
            for name, (dtype, n, spread) in tensors.items()
        }
        files.append(pack_safetensors(made))
        store.add(save(folder / "m.safetensors", files[-1]), whole=whole)
    assert [stored_bytes(store, sha256(data)) for data in files] == files


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES, 2 * BLOCK_BYTES + 1])
def test_a_file_of_no_known_format_comes_back(store, home, size):
    data = random.Random(0).randbytes(size)
    store.add(save(home / "data.bin", data))
    store.checkout(sha256(data), to="copy")
    assert (home / "copy").read_bytes() == data


def test_what_torch_writes_is_deduplicated_across_its_formats(store, home):
    import torch
    from torch.distributed import checkpoint

    weight = torch.from_numpy(trained(0, 300_000))
    state = {"weight": weight, "empty": torch.empty(0), "half": weight.bfloat16()}
    torch.save(state | {"tied": weight, "view": weight[5:]}, "zip.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save(state, checkpoint_id="sharded", no_dist=True)
    first, *others = store.add("zip.pt", "legacy.pt", "sharded")
    assert first.written_bytes < 0.85 * first.file.size_bytes
    assert max(added.written_bytes for added in others) < 3000
    for added in (first, *others):
        assert stored_bytes(store, added.file.sha256) == (home / added.file.path).read_bytes()


@pytest.mark.parametrize("names", [("ckpt.pt", "ckpt.pt"), ("c-900/m.bin", "c-1000/m.bin")])
def test_the_next_version_costs_only_the_change_to_its_trained_tensors(store, home, names):
    (first,) = store.add(save(home / names[0], model_bytes(0)))
    (second,) = store.add(save(home / names[1], model_bytes(1)))
    assert second.written_bytes < 0.3 * first.written_bytes


def test_a_block_stands_alone_when_its_base_is_no_help(store, home):
    for seed in range(2):
        (added,) = store.add(save(home / "a.pt", torch_bytes(size_bytes=400_000, seed=seed)))
    version = Repository(home / "guard-runs").read_version(added.file.sha256)
    assert len(chain(Repository(home / "guard-runs").block_file, version.extents[0].blocks)) == 1


def test_chains_are_at_most_four_deep(store, home):
    disk, depths = Repository(home / "guard-runs"), []
    for step in range(7):
        (added,) = store.add(save(home / "m.safetensors", model_bytes(step)))
        head = disk.read_version(added.file.sha256).extents[0]
        depths.append(len(chain(disk.block_file, head.blocks)) - 1)
    assert depths == [0, 1, 2, 3, 4, 0, 1]


def test_more_effort_gives_a_smaller_store(home):
    files = [save(home / f"{step}.safetensors", model_bytes(step, 100_000)) for step in (0, 1)]
    sizes = {}
    for compression in ("none", "fast", "max"):
        store = Store(home / compression)
        store.add(*files, compression=compression)
        sizes[compression] = store.size().compressed_bytes
        assert store.fsck().damage == []
    assert sizes["none"] > 3 * 400_000 > sizes["fast"] > sizes["max"]


def test_whole_files_share_no_tensors(store, home):
    store.add(save(home / "m.safetensors", model_bytes(0)), whole=True)
    assert len(block_files(store)) == 1


def test_a_stream_seeks_and_reads_like_the_file(store, home):
    data = model_bytes(0, 300_000)
    store.add(save(home / "m.safetensors", data))
    choose = random.Random(0)
    with store.open(sha256(data)) as stream:
        assert (stream.seek(0, io.SEEK_END), stream.read(), stream.writable()) == (
            len(data),
            b"",
            False,
        )
        for _ in range(40):
            at, length = choose.randrange(len(data)), choose.choice([1, 200, 1_500_000])
            stream.seek(at)
            assert stream.read(length) == data[at : at + length]
            assert stream.tell() == min(at + length, len(data))


def test_listing_and_releasing_need_no_numpy(home):
    code = "import sys, guard.store as s; s.Store().log(); s.Store().reclaim(); print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_torch_file_over_4_gib_comes_back_in_bounded_memory(home):
    make = (
        "import torch; big = torch.arange(2**30 + 2**20, dtype=torch.int32);"
        "torch.save({'big': big, 'after': torch.rand(5000)}, 'big.pt')"
    )
    subprocess.run([sys.executable, "-c", make], check=True)
    for arguments in (
        ["add", "big.pt"],
        ["commit", "-m", "big"],
        ["checkout", "big.pt", "--to", "copy.pt"],
    ):
        # A fresh parent, because a child's peak memory starts from its parent's.
        measure = (
            "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
            "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        )
        printed = subprocess.check_output(
            [sys.executable, "-c", measure, GUARD, "store", *arguments]
        )
        assert int(printed.split()[-1]) * 1024 < 150e6
    subprocess.run(["cmp", "big.pt", "copy.pt"], check=True)
    disk = Repository(home / "guard-runs")
    extents = disk.read_version(disk.read_index().files[0].file.sha256).extents
    assert [(e.name, e.offset > 2**32) for e in extents] == [("big", False), ("after", True)]
