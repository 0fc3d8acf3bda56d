"""A store as the first release wrote it. Never regenerate it: users have such stores."""

import tarfile
from pathlib import Path

from guard.runs.run import RunFolder
from guard.store.blocks import Arrangement, Prediction, read_block

from support.checkpoint_files import torch_bytes
from support.stores import block_files, sha256


def test_a_store_of_format_1_opens_whole(store, home):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(home, filter="data")
    blocks = [read_block(lambda _, path=path: path, b"") for path in block_files(store)]
    assert {block.prediction for block in blocks} == set(Prediction)
    assert {block.arrangement for block in blocks} == set(Arrangement)

    assert (store.gc().size_bytes, store.fsck().versions, store.fsck().damage) == (0, 9, [])
    lossy, *exact = store.log()
    assert [(c.step, c.metrics["loss"]) for c in exact] == [
        (n, 2 / (n + 1)) for n in (4, 3, 2, 1, 0)
    ]
    assert lossy.files[0].lossy_of
    for commit in store.log():
        store.checkout(commit.id)
        assert sha256((home / commit.files[0].path).read_bytes()) == commit.files[0].sha256
    assert {file.path for file in store.status()} > {"notes.txt", "zeros.bin"}

    run = RunFolder(home / "guard-runs/20261225-120000__train__nogit")
    (hold,) = store.holds(run)
    store.restore(run, hold.checkpoint, "kept")
    assert (home / "kept/model.pt").read_bytes() == torch_bytes(step=10, size_bytes=4096)
