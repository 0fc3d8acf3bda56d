"""Nobody can read a copy who cannot read its original."""

import os

import pytest

from guard.core import permissions
from guard.launch.starting_copy import copy_into
from guard.runs.checkpoints import read_checkpoints
from guard.runs.writer import RunWriter
from guard.store import Store

from support import stores
from support.provenance import commit, files_holding, gathered, write
from support.stores import block_files, model_bytes
from support.transfers import make_run, pulled_run, push, save


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return os.stat(path).st_mode & 0o777


@pytest.mark.parametrize(
    ("file", "folder", "copy"),
    [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o755, 0o700, 0o700)],
)
def test_a_closed_folder_counts_unless_the_copy_is_in_it_too(tmp_path, file, folder, copy):
    original = stores.save(tmp_path / "folder/file", b"")
    original.chmod(file)
    original.parent.chmod(folder)
    assert permissions.for_copy(original, tmp_path / "runs") == copy
    assert permissions.for_copy(original, tmp_path / "folder/runs") == file


def test_the_copys_group_gets_nothing_that_was_given_to_another(tmp_path, monkeypatch):
    original = stores.save(tmp_path / "file", b"")
    original.chmod(0o640)
    monkeypatch.setattr(os, "getegid", lambda: original.stat().st_gid + 1)
    assert permissions.for_copy(original, tmp_path) == 0o600


@pytest.mark.parametrize("original", [0o600, 0o644], ids=oct)
def test_all_that_shows_a_config_or_a_change_is_as_private_as_it(tmp_path, original):
    commit(tmp_path, {"t.py": ""})
    write(tmp_path, {"c.yaml": "note: private-words\n", "t.py": "x = 1\n"})
    (tmp_path / "c.yaml").chmod(original)
    found = gathered(tmp_path, "t.py", "c.yaml", until="git")
    run = make_run(tmp_path / "guard-runs", inputs=found.inputs, config=found.config)
    os.replace(found.run.inputs_dir, run.inputs_dir)
    RunWriter(run).write_manifest(run.read_manifest())
    push(run, tmp_path / "remote")

    for copy in (run, pulled_run(tmp_path / "remote", tmp_path / "there/guard-runs")):
        names = files_holding("private-words", copy.path)
        assert [mode(next(copy.path.rglob(os.path.basename(n)))) for n in names] == [original] * 3
        assert mode(copy.log_file) == 0o644
    assert [mode(path) for path in tmp_path.glob("remote/runs/*")] == [original]
    assert sum(mode(path) == original for path in tmp_path.glob("remote/data/*/*")) >= 2


@pytest.mark.parametrize("original", [0o600, 0o644], ids=oct)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_every_copy_of_a_checkpoint_is_as_private_as_it(tmp_path, original, is_deleted):
    run = make_run(tmp_path / "a/guard-runs")
    checkpoint, store = save(run, model_bytes(1)), Store(run.runs_dir)
    run.resolve(checkpoint.path).chmod(original)
    store.store_checkpoint(run, checkpoint, "safety")
    if is_deleted:
        run.resolve(checkpoint.path).unlink()
        kept = store.hold(run, checkpoint, "kept")
        store.release(next(hold for hold in store.holds(run) if hold != kept))
    push(run, tmp_path / "remote")
    pulled = pulled_run(tmp_path / "remote", tmp_path / "b/guard-runs")

    copies = tmp_path / "copies"
    store.restore(run, checkpoint, copies / "restored")
    store.checkout(checkpoint.sha256, to=copies / "by hash")
    Store(pulled.runs_dir).restore(pulled, read_checkpoints(pulled)[0], copies / "pulled")
    copy_into(run, checkpoint, copies, lambda *_: None)
    assert [mode(path) for path in copies.iterdir()] == [original] * 4
    blocks = [*block_files(store), *block_files(Store(pulled.runs_dir))]
    assert set(map(mode, [*blocks, *tmp_path.glob("remote/data/*/*.pack")])) == {original}


def test_files_with_the_same_bytes_each_come_back_with_their_own_permissions(tmp_path):
    store, modes = Store(tmp_path / "guard-runs"), {"a": 0o755, "b": 0o600}
    for name, original in modes.items():
        stores.save(tmp_path / "files" / name, b"same").chmod(original)
    store.add(tmp_path / "files")
    store.checkout(store.commit("both").id, to=tmp_path / "copies")
    assert {name: mode(tmp_path / "copies" / name) for name in modes} == modes
