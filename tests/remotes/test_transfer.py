import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from guard.core import jsonio
from guard.core.errors import GuardError
from guard.remotes.format import PART_BYTES
from guard.remotes.push import push_run
from guard.remotes.remote import Remote
from guard.remotes.transport import exit_timeout_s
from guard.runs.checkpoints import read_checkpoints
from guard.runs.records import Git, Reason
from guard.runs.run import RunFolder
from guard.runs.writer import RunWriter
from guard.store import Store

from support import stores
from support.stores import block_files, flip_bit, model_bytes
from support.suggestions import suggested
from support.transfers import (
    add_attempt,
    held_bytes,
    make_run,
    pull,
    pulled_run,
    push,
    rewrite,
    save,
    size_of,
    steps_on,
)

LARGE = 400_000


@pytest.fixture
def here(tmp_path):
    return tmp_path / "a/guard-runs"


@pytest.fixture
def there(tmp_path):
    return tmp_path / "b/guard-runs"


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_the_record_and_the_resume_point_arrive_and_no_copy_is_left_behind(here, there, remote):
    run = make_run(here)
    odd_name = os.fsdecode(b"caf\xe9.yaml")
    (run.inputs_dir / odd_name).write_text("lr: 1")
    stores.save(run.inputs_dir / "checkpoint/parent.pt", b"a branch's copy")
    for step in (1, 2):
        save(run, model_bytes(step))
    push(run, remote)
    assert block_files(Store(here)) == []

    copy = pulled_run(remote, there, "train")
    assert held_bytes(copy) == [model_bytes(2)]
    assert copy.log_file.read_text() == "step 1\n"
    assert os.listdir(copy.inputs_dir) == [odd_name]
    assert [(c.present, c.stored) for c in read_checkpoints(copy)] == [
        (False, False),
        (False, True),
    ]
    assert Store(there).fsck().damage == []


def test_all_sends_every_checkpoint_and_a_folder_comes_back_whole(here, there, remote):
    run = make_run(here)
    save(run, model_bytes(1))
    for name, data in {"model.safetensors": model_bytes(2), "sub/empty": b""}.items():
        stores.save(run.output_dir / "checkpoint-20" / name, data)
    stores.record(run, run.output_dir / "checkpoint-20", 2, sha256="0" * 64)
    push(run, remote, everything=True)
    assert held_bytes(pulled_run(remote, there)) == [model_bytes(1), model_bytes(2), b""]


def test_the_next_checkpoint_costs_what_it_added_to_the_store(here, there, remote):
    run = make_run(here)
    save(run, model_bytes(1, LARGE), keep="kept")
    push(run, remote)
    pull(remote, there)
    before = size_of(Store(here).path)
    save(run, model_bytes(2, LARGE), keep="kept")
    added = size_of(Store(here).path) - before
    assert push(run, remote).sent_bytes <= 1.05 * added
    assert pull(remote, there).received_bytes <= 1.05 * added


def test_with_nothing_new_nothing_is_sent_even_by_the_machine_that_pulled(here, there, remote):
    run = make_run(here)
    stores.record(run, stores.save(here.parent / "out/a.pt", model_bytes(1)), 1)
    push(run, remote)
    before, copy = files_in(remote), pulled_run(remote, there)
    for pushed in (push(run, remote), push(copy, remote)):
        assert (pushed.sent_bytes, pushed.changed) == (0, False)
    assert files_in(remote) == before
    assert not pull(remote, there).changed


def test_a_run_does_not_send_the_blocks_that_another_left(here, there, remote):
    for name, step in (("first", 1), ("second", 2)):
        run = make_run(here, name)
        save(run, model_bytes(step, LARGE))
        sent_bytes = push(run, remote).sent_bytes
    assert sent_bytes < 0.55 * len(model_bytes(2, LARGE))
    assert held_bytes(pulled_run(remote, there, "second")) == [model_bytes(2, LARGE)]


@pytest.mark.slow
def test_a_log_that_grows_is_not_sent_again_from_its_start(here, there, remote):
    run = make_run(here)
    log = os.urandom(PART_BYTES + 100)
    run.log_file.write_bytes(log)
    push(run, remote)
    run.log_file.write_bytes(log + b"more")
    add_attempt(run, "2030-01-01T00:00:00.000Z")
    assert push(run, remote).sent_bytes < 10_000
    assert pulled_run(remote, there).log_file.read_bytes() == log + b"more"


@pytest.mark.parametrize(("keep", "steps"), [("auto", [60]), ("2", [50, 60])])
def test_a_mirror_keeps_only_what_keep_would(here, there, remote, keep, steps):
    run = make_run(here, state="running", options={"keep": keep})
    for _ in range(6):
        Store(here).release_run(run)
        save(run, data := os.urandom(100_000), keep="safety" if keep == "auto" else "kept")
        push(run, remote, mirroring=True)
    assert steps_on(remote) == steps
    assert size_of(remote) < 110_000 * len(steps)
    assert held_bytes(pulled_run(remote, there))[-1] == data


def test_the_remote_keeps_its_resume_point_when_the_next_cannot_be_sent(here, remote):
    run = make_run(here)
    save(run, model_bytes(1))
    push(run, remote, mirroring=True)
    flip_bit(run.resolve(save(run, model_bytes(2)).path), 500)
    assert "has changed" in push(run, remote, mirroring=True).problems[0]
    assert steps_on(remote) == [10]


@pytest.mark.slow
def test_chains_that_differ_between_two_stores_still_decode(here, there, remote):
    """On the remote, step 5 is four deltas deep. Here it is a base, with four deltas on it."""
    theirs, run = make_run(there, "theirs"), make_run(here)
    for step in range(1, 6):
        save(theirs, model_bytes(step), keep="kept")
        save(run, model_bytes(step + 4), keep="kept")
    push(theirs, remote)
    push(run, remote)
    for runs_dir in (there, there.with_name("empty")):
        copy = pulled_run(remote, runs_dir, "train")
        assert held_bytes(copy) == [model_bytes(step) for step in range(5, 10)]
        assert Store(runs_dir).fsck().damage == []


def test_copies_that_diverged_replace_each_other_only_by_force(here, there, remote):
    run = make_run(here)
    save(run, model_bytes(1))
    push(run, remote)
    copy = pulled_run(remote, there)
    add_attempt(copy, "2030-01-01T00:00:00.000Z")
    save(copy, model_bytes(2))
    push(copy, remote)
    with pytest.raises(GuardError, match="has a later copy"):
        push(run, remote)
    add_attempt(run, "2030-01-02T00:00:00.000Z")
    save(run, model_bytes(3))
    with pytest.raises(GuardError, match="guard push --force"):
        push(run, remote)
    with pytest.raises(GuardError, match="guard pull --force"):
        pull(remote, here)
    assert read_checkpoints(run)[-1].sha256 == stores.sha256(model_bytes(3))

    push(run, remote, force=True)
    pull(remote, there, force=True)
    assert held_bytes(copy)[-1] == model_bytes(3)
    assert (copy.output_dir / "step-2.safetensors").read_bytes() == model_bytes(2)


@pytest.mark.parametrize(
    ("command", "goes_on_here", "after", "seed"),
    [
        ("push", False, "get it with:", 2),
        ("push", True, "To replace that:", 3),
        ("pull", True, "To replace this one:", 2),
        ("pull", True, "To have both:", 3),
    ],
)
def test_the_command_that_is_suggested_for_two_copies_runs(
    project, there, remote, command, goes_on_here, after, seed
):
    run = make_run(project.path / "my runs")
    save(run, model_bytes(1))
    push(run, remote)
    copy = pulled_run(remote, there)
    add_attempt(copy, "2030-01-01T00:00:00.000Z")
    save(copy, model_bytes(2))
    push(copy, remote)
    if goes_on_here:
        add_attempt(run, "2030-01-02T00:00:00.000Z")
        save(run, model_bytes(3))
    refusal = project.guard(command, run.id, remote, "--runs-dir", "my runs", expect=1).stderr
    project.guard(*suggested(refusal, after))
    assert read_checkpoints(run)[-1].sha256 == stores.sha256(model_bytes(seed))
    if after == "To have both:":
        run = RunFolder(project.path / "DIR" / run.id)
    push(run, remote)  # the two agree now


def test_a_run_comes_home_with_its_own_files_still_its_own(here, there, remote):
    run = make_run(here)
    first = stores.record(run, stores.save(here.parent / "out/a.pt", model_bytes(1)), 1)
    push(run, remote)
    copy = pulled_run(remote, there)
    add_attempt(copy, "2030-01-01T00:00:00.000Z")
    save(copy, model_bytes(2))
    push(copy, remote)
    pull(remote, here)
    assert [(c.path, c.present) for c in read_checkpoints(run)] == [
        (first.path, True),
        ("output/step-2.safetensors", False),
    ]
    assert run.read_manifest().cwd == str(here.parent)


def test_a_pull_never_replaces_a_live_run(here, remote):
    run = make_run(here, state="running")
    push(run, remote)
    with pytest.raises(GuardError, match="is live"):
        pull(remote, here, force=True)


def test_machines_push_at_once_and_of_two_copies_of_a_run_one_is_told(tmp_path, here, remote):
    push(make_run(here, "shared"), remote)
    runs = []
    for number in range(2):
        runs_dir = tmp_path / str(number) / "guard-runs"
        runs += [pulled_run(remote, runs_dir), make_run(runs_dir, f"own{number}")]
        add_attempt(runs[-2], f"2030-01-0{number + 1}T00:00:00.000Z")
    for step, run in enumerate(runs):
        save(run, model_bytes(step), keep="kept")
    with ThreadPoolExecutor(4) as pool:
        pushes = [pool.submit(push, run, remote) for run in runs]
    refused = [step for step, done in enumerate(pushes) if done.exception()]
    assert refused in ([0], [2])
    assert "went on both here and elsewhere" in str(pushes[refused[0]].exception())
    for step in {0, 1, 2, 3} - set(refused):
        copy = pulled_run(remote, tmp_path / "c/guard-runs", runs[step].id)
        assert held_bytes(copy) == [model_bytes(step)]


@pytest.mark.parametrize("kind", ["pack", "catalog", "part", "snapshot"])
@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_damage_on_the_remote_is_found_and_no_run_appears(here, there, remote, kind, harm):
    run = make_run(here)
    save(run, model_bytes(1))
    push(run, remote)
    path = next(remote.rglob(f"*.{kind}"))
    middle = path.stat().st_size // 2
    flip_bit(path, middle) if harm == "flip" else os.truncate(path, middle)
    with pytest.raises(GuardError, match=r"^backup: .*damaged"):
        pull(remote, there)
    assert not [*there.glob("*__*")]


def test_a_push_mends_what_went_missing_from_the_remote(here, there, remote):
    run = make_run(here)
    save(run, model_bytes(1))
    push(run, remote)
    for kind in ("pack", "part"):
        next(remote.rglob(f"*.{kind}")).unlink()
    push(run, remote)
    assert held_bytes(pulled_run(remote, there)) == [model_bytes(1)]


@pytest.mark.parametrize("path", ["{tmp}/victim", "../../../victim", ".put-back.json", "/"])
def test_a_pulled_checkpoint_belongs_in_the_runs_own_folder(tmp_path, here, there, remote, path):
    run = make_run(here)
    checkpoint = save(run, model_bytes(1), keep="kept")
    jsonio.append_line(run.checkpoints_file, replace(checkpoint, path=path.format(tmp=tmp_path)))
    push(run, remote)
    copy = pulled_run(remote, there)
    [restored] = Store(there).checkout(f"{copy.id}@last")
    assert Path(restored.path).is_relative_to(copy.path / "pulled")


def _file(name):
    return lambda snapshot, _: snapshot["files"].update({name: snapshot["files"]["output.log"]})


def _field(**fields):
    return lambda _, manifest: manifest.update(fields)


_ESCAPING = {"path": "../../victim", "size_bytes": 1, "sha256": "0" * 64}
_CHECKPOINT = {"number": 9, "path": "output/c", "state": "intact", "written_at": ""}


@pytest.mark.parametrize(
    "edit",
    [
        *map(_file, ["../victim.log", "inputs/../../victim", "/victim", ".put-back.json", "a\0"]),
        lambda snapshot, _: snapshot["files"].update({"output.log": ["../../secret"]}),
        _field(run_id="../other"),
        _field(parent={"run_id": "../..", "kind": "branch"}),
        _field(inputs=[{"kind": "config", "path": "/a.yaml", "copy": "/etc/passwd"}]),
        _field(inputs=[{"kind": "config", "path": "/../../a.yaml"}]),
        _field(checkpoints=[_CHECKPOINT | {"files": [_ESCAPING]}]),
        _field(schema_version=99),
    ],
)
def test_a_record_with_an_unsafe_name_is_refused(tmp_path, here, there, remote, edit):
    push(make_run(here), remote)
    rewrite(remote, edit)
    before = files_in(tmp_path)
    with pytest.raises(GuardError, match=r"not safe|damaged|newer guard"):
        pull(remote, there)
    assert files_in(tmp_path) - before <= {there / ".gitignore"}


def test_a_pulled_record_does_not_say_where_this_machine_pushes(here, there, remote):
    push(make_run(here, options={"push": "/srv/other", "runs-dir": "/srv", "keep": "2"}), remote)
    assert pulled_run(remote, there).read_manifest().options == {"push": str(remote), "keep": "2"}


def test_a_run_is_not_pulled_into_a_folder_of_the_users_that_has_its_name(here, there, remote):
    run = make_run(here)
    run = RunFolder(run.path.rename(here / "src"))
    RunWriter(run).write_manifest(replace(run.read_manifest(), run_id="src"))
    push(run, remote)
    mine = stores.save(there / "src/train.py", b"")
    with pytest.raises(GuardError, match="in the way"):
        pull(remote, there)
    assert files_in(there) == {mine}
    assert pull(remote, there.with_name("empty"), "train").run_id == "src"


def test_a_run_moves_to_the_same_place_in_the_checkout_that_pulls_it(here, there, remote):
    run = make_run(here, git=Git(root="/home/a/repo"))
    command = ["train.py", "--data=/home/a/repo/data", "/home/a/repo2", f"{run.path}/output"]
    RunWriter(run).write_manifest(
        replace(run.read_manifest(), cwd="/home/a/repo/vision", command=command)
    )
    push(run, remote)
    (there.parent / ".git").mkdir(parents=True)
    copy = pulled_run(remote, there)
    manifest, root = copy.read_manifest(), there.parent
    assert (manifest.git.root, manifest.cwd) == (str(root), f"{root}/vision")
    assert manifest.command[1:] == [f"--data={root}/data", "/home/a/repo2", str(copy.output_dir)]


def test_a_later_format_is_left_alone(here, remote):
    stores.save(remote / "format", b"guard remote 2\n")
    with pytest.raises(GuardError, match="upgrade guard"):
        push(make_run(here), remote)
    assert files_in(remote) == {remote / "format"}


def test_a_disk_that_is_not_mounted_is_not_made_up(tmp_path, here):
    with pytest.raises(GuardError, match="is it mounted"):
        push(make_run(here), tmp_path / "mnt/disk/runs")
    assert not (tmp_path / "mnt").exists()


def test_a_remote_of_format_1_can_be_pulled(there, remote):
    shutil.copytree(Path(__file__).with_name("format_1"), remote)
    pulled = pull(remote, there, "sample")
    run = RunFolder(Path(pulled.path))
    assert [c.step for c in pulled.checkpoints] == [10, 20]
    assert [*map(stores.sha256, held_bytes(run))] == [c.sha256 for c in pulled.checkpoints]
    assert run.log_file.read_text() == "step 1\n"


def test_a_disk_that_is_unmounted_under_a_mirror_is_not_begun_anew(tmp_path, here):
    (mount_point := tmp_path / "nas").mkdir()
    run = make_run(here, state="running")
    with Remote(str(mount_point / "runs"), "nas") as remote:
        push_run(run, remote, mirroring=True)
        (mount_point / "runs").rename(tmp_path / "unplugged")
        save(run, model_bytes(1), keep="safety")
        with pytest.raises(GuardError, match="is it mounted"):
            push_run(run, remote, mirroring=True)
        assert os.listdir(mount_point) == []
        (tmp_path / "unplugged").rename(mount_point / "runs")
        push_run(run, remote, mirroring=True)
    assert steps_on(mount_point / "runs") == [10]


def test_a_mirror_carries_on_when_the_clock_is_set_back(here, remote):
    push(run := make_run(here, state="running"), remote, mirroring=True)
    rewrite(remote, lambda snapshot, _: snapshot["history"][0].update(seen_at="2999"))
    assert push(run, remote, mirroring=True).changed


def test_the_newest_run_goes_by_its_start_whatever_its_id(here, there, remote):
    for run_id in ("zebra", "a__b__c"):
        push(make_run(here, run_id=run_id), remote)
    assert [pull(remote, there, name).run_id for name in (None, "train")] == ["a__b__c"] * 2


def test_force_is_not_suggested_against_another_run_with_the_same_id(here, there, remote):
    push(make_run(here, run_id="big-1"), remote)
    with pytest.raises(GuardError, match="has a different run"):
        push(make_run(there, run_id="big-1"), remote)
    with pytest.raises(GuardError, match="a different run here"):
        pull(remote, there)


def test_a_last_push_leaves_a_slurm_job_the_time_to_requeue(here, monkeypatch):
    cut_short, failed = (make_run(here, reason=Reason(kind, "")) for kind in ("signal", "exit"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert exit_timeout_s(cut_short, 900) == 900
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert [exit_timeout_s(run, 900) for run in (cut_short, failed)] == [10, 900]


def test_verify_checks_a_pulled_checkpoint_in_the_store(project, here, remote):
    save(run := make_run(here), model_bytes(1))
    push(run, remote)
    pull(remote, project.runs_dir)
    assert project.guard("verify").stdout == f"{run.id}  1 file unchanged\n"
    flip_bit(block_files(Store(project.runs_dir))[0], -1)
    assert "the store's copy of output/step-1" in project.guard("verify", expect=1).stdout
