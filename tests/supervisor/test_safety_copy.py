"""The safety copy and --keep, in real runs."""

import signal
import subprocess

import pytest

from guard.core.units import MIB
from guard.store.repository import Repository

from support.checkpoint_files import torch_bytes
from support.project import GUARD
from support.small_disk import small_disk
from support.trainers import IDLE, events, finish, helper, outcome, script, start, wait_warning
from support.waiting import paths_in, wait_for

# Saves each step once the test lets it.
STEPPED = """
note("ready")
for step in (1, 2, 3):
    until(f"go{step}")
    save(PATH.format(step=step), step=step, seed=step)
until("end")
"""


def protected_step(project):
    return (project.status()["protected_checkpoint"] or {}).get("step")


def stored_steps(project):
    return [c["step"] for c in project.manifest()["checkpoints"] if c["stored"]]


def run_steps(project, path, *options):
    guard = start(project, f"PATH = {path!r}\n{STEPPED}", *options)
    for step in (1, 2, 3):
        project.write(f"go{step}")
        wait_for(lambda step=step: protected_step(project) == step)
    finish(project, guard)


def test_a_trainer_killed_while_overwriting_its_only_checkpoint_loses_nothing(project):
    guard = start(
        project,
        """
        save("ckpt.pt", step=1)
        note("ready")
        until("go")
        with open("ckpt.pt", "wb", buffering=0) as file:
            file.write(b"PK\\x03\\x04 half of step 2")
            os.kill(os.getpid(), 9)
        """,
    )
    wait_for(lambda: protected_step(project) == 1)
    project.write("go")
    assert guard.wait() == 137
    assert [(c["state"], c["stored"]) for c in project.manifest()["checkpoints"]] == [
        ("intact", True),
        ("torn", False),
    ]
    project.guard("store", "gc")
    project.guard("store", "checkout", project.latest.name)
    assert (project.path / "ckpt.pt").read_bytes() == torch_bytes(step=1, optimizer=True)


@pytest.mark.parametrize(
    ("path", "keep", "expected"),
    [
        ("step-{step}.pt", "auto", []),
        ("ckpt.pt", "auto", [3]),
        ("ckpt.pt", "2", [2, 3]),
        ("step-{step}.pt", "all", [1, 2, 3]),
    ],
)
@pytest.mark.slow
def test_what_stays_in_the_store_after_the_run(project, path, keep, expected):
    run_steps(project, path, "--keep", keep)
    assert stored_steps(project) == expected
    assert len([*project.runs_dir.glob(".store/versions/*")]) == len(expected)
    for step in expected:
        project.guard("store", "checkout", f"train@{step}", "--to", f"back/{step}")
        saved = torch_bytes(step=step, optimizer=True, seed=step)
        assert (project.path / f"back/{step}").read_bytes() == saved


@pytest.mark.slow
def test_tomorrows_run_cannot_cost_todays_only_checkpoint(project):
    script(project, "save('gpt2.pt', step=int(sys.argv[1]))")
    project.guard("exec", "--name", "today", "train.py", "1")
    project.guard("exec", "train.py", "2")
    project.guard("store", "checkout", "today", "--to", "back.pt")
    assert (project.path / "back.pt").read_bytes() == torch_bytes(step=1, optimizer=True)


def test_keep_none_makes_no_store(project):
    project.guard("exec", "--keep", "none", script(project, "save('model.pt')"))
    assert len(project.manifest()["checkpoints"]) == 1
    assert not (project.runs_dir / ".store").exists()


def test_a_trainer_that_outruns_the_store_has_its_newest_protected_and_the_skip_recorded(project):
    guard = start(project, f"[save(f'step-{{n}}.pt', step=n) for n in range(40)]\n{IDLE}")
    wait_for(lambda: protected_step(project) == 39)
    wait_for(lambda: stored_steps(project) == [39])
    finish(project, guard)
    assert "skipped" in events(project)
    assert "as a newer was ready" in (project.latest / "events.jsonl").read_text()


def test_a_copy_never_takes_the_disk_under_its_limit(project):
    script(project, f"save('disk/ckpt.pt', size_bytes=3 << 19)\n{IDLE}")
    with small_disk(project.path / "disk", "12m") as disk:
        options = ["--min-disk", "5M", "--runs-dir", "disk/runs", "train.py"]
        guard = subprocess.Popen(
            [*disk.enter(project.path), GUARD, "exec", *options], env=project.env
        )
        project.runs_dir = disk.path / "runs"
        run = wait_for(lambda: [*project.runs_dir.glob("2*/status.json")])[0].parent
        wait_for(lambda: "no room to store" in str(project.manifest(run)["warnings"]))
        project.write("end")
        assert guard.wait() == 0
        assert sum(f.stat().st_size for f in disk.path.glob("runs/.store/**/*")) < MIB


def test_stop_on_nan_stops_and_keeps_the_copy_from_before(project):
    guard = start(
        project,
        """
        signal.signal(signal.SIGTERM, lambda *_: (save("ckpt.pt", step=2), os._exit(0)))
        save("ckpt.pt", step=1)
        print("step=1 loss=0.5")
        note("ready")
        until("go")
        print("step=2 loss=nan")
        until("end")
        """,
        "--stop-on-nan",
    )
    wait_for(
        lambda: protected_step(project) == 1 and project.status()["metrics"].get("loss") == 0.5
    )
    project.write("go")
    assert guard.wait() == 124
    assert outcome(project) == ("stopped", "diverged")
    assert project.manifest()["metrics"]["loss"] == "NaN"
    assert stored_steps(project) == [1]


def test_without_stop_on_nan_a_divergence_is_only_warned_of(project):
    guard = start(project, f"print('step=2 loss=nan')\n{IDLE}")
    wait_warning(project, "--stop-on-nan")
    finish(project, guard)


@pytest.mark.slow
def test_a_resumed_run_does_not_call_its_earlier_checkpoints_skipped(project):
    body = """
    step = 2 if "--resume" in sys.argv else 1
    if step == 1:
        save("step-0.pt", step=0)
    save(f"step-{step}.pt", step=step)
    note(f"saved-{step}")
    until(f"end-{step}")
    sys.exit(1)
    """
    first = ("exec", "--resume-args=--resume {checkpoint}", script(project, body))
    for step, command in enumerate((first, ("resume",)), 1):
        guard = project.start(*command)
        project.wait_file(f"saved-{step}")
        wait_for(lambda step=step: project.status() and protected_step(project) == step)
        project.write(f"end-{step}")
        assert guard.wait() == 1
    resumed = [event["event"] for event in project.record("events.jsonl") if event["attempt"] == 2]
    assert "skipped" not in resumed


LARGE = "from functools import partial\nsave = partial(save, size_bytes=9 << 20)\n"


def in_store(project, folder):
    return [path for path in paths_in(project.runs_dir / ".store" / folder) if path.is_file()]


@pytest.mark.slow
def test_a_large_save_is_read_once_and_copied_as_it_is(project):
    guard = start(project, f"{LARGE}PATH = 'ckpt.pt'\n{STEPPED}")
    for step in (1, 2):
        project.write(f"go{step}")
        wait_for(lambda step=step: protected_step(project) == step)
    size_bytes = (project.path / "ckpt.pt").stat().st_size
    written_bytes = helper(project, "checkpoints").io_counters().write_chars
    assert 2 * size_bytes < written_bytes < 3 * size_bytes
    assert helper(project, "storing").io_counters().write_chars < size_bytes / 2
    wait_for(lambda: len(in_store(project, "plain")) == 1)
    project.write("go3")
    finish(project, guard)
    assert in_store(project, "blocks") + in_store(project, "drafts") == []
    [copy] = in_store(project, "plain")
    assert copy.read_bytes() == (project.path / "ckpt.pt").read_bytes()

    project.guard("push", project.path / "remote")
    project.guard("pull", project.latest.name, project.path / "remote", "--runs-dir", "pulled")
    project.guard("verify", "--runs-dir", "pulled")


@pytest.mark.slow
def test_large_saves_that_are_kept_end_up_compressed(project):
    body = f"{LARGE}for step in (1, 2, 3): save(f'step-{{step}}.pt', step=step, seed=step)"
    project.guard("exec", "--keep", "2", script(project, body))
    assert stored_steps(project) == [2, 3]
    assert in_store(project, "plain") + in_store(project, "drafts") == []
    assert project.json("store", "fsck") == {"versions": 2, "damage": []}


@pytest.mark.slow
def test_a_large_save_that_is_not_wanted_leaves_no_draft(project):
    body = f"{LARGE}save('step-1.pt', step=1, nan=True)\nsave('step-2.pt', step=2)\n{IDLE}"
    guard = start(project, body)
    wait_for(lambda: protected_step(project) == 2)
    assert in_store(project, "drafts") == []
    finish(project, guard)
    assert in_store(project, "plain") == []


@pytest.mark.slow
def test_a_copy_that_does_not_fit_as_it_is_is_compressed(project):
    body = """
        from support.checkpoint_files import pack_safetensors
        zeros = pack_safetensors({"weight": ("F32", [5 << 20], bytes(20 << 20))})
        Path("disk/model.safetensors").write_bytes(zeros)
    """
    with small_disk(project.path / "disk", "36m") as disk:
        options = ["--min-disk", "5M", "--runs-dir", "disk/runs", script(project, body)]
        subprocess.run([*disk.enter(project.path), GUARD, "exec", *options], env=project.env)
        project.runs_dir = disk.path / "runs"
        [manifest] = project.runs_dir.glob("2*/manifest.json")
        assert project.manifest(manifest.parent)["checkpoints"][0]["stored"]
        assert in_store(project, "plain") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "command"),
    [(signal.SIGTERM, ["resume"]), (signal.SIGINT, ["eval", "latest", "train.py", "{checkpoint}"])],
)
def test_work_after_the_scripts_end_can_be_cut_short_and_done_later(project, number, command):
    body = """
        if sys.argv[1:]:
            sys.exit(note("given", sys.argv[1]))
        save("step-1.pt", step=1)
        note("ready")
        until("go")
        save("step-2.pt", step=2)
        sys.exit(3)
    """
    options = "--resume-args", "{checkpoint}"
    guard = start(project, body, *options, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: protected_step(project) == 1)
    helper(project, "checkpoints").suspend()  # as if its disk were slow
    project.write("go")
    assert "reading its last" in next(line for line in guard.stderr if "has ended" in line)
    guard.send_signal(number)
    assert "Its last saves will be recorded" in guard.communicate()[1]
    assert (guard.returncode, project.manifest()["state"]) == (3, "failed")
    assert stored_steps(project) == [1]
    assert "step-1.pt" in (project.latest / "SHA256SUMS").read_text()

    project.guard(*command)
    assert (project.path / "given").read_text().endswith("step-2.pt")


def test_status_says_that_the_last_saves_are_not_listed_and_show_records_them(project):
    body = 'note("ready"); until("go"); save("step-2.pt", step=2)'
    guard, _ = end_with_a_slow_tracker(project, body)
    guard.terminate()
    guard.communicate()
    said = project.guard("status").stdout
    assert "Not listed" in said
    assert f"guard show {project.latest.name}" in said
    assert "step-2.pt" in project.guard("show").stdout
    said = project.guard("status").stdout
    assert ("step-2.pt" in said, "Not listed" in said) == (True, False)


def end_with_a_slow_tracker(project, body, *options):
    """Run the script to its end, with the tracker frozen from "ready" on. Returns both."""
    guard = start(project, body, *options, stderr=subprocess.PIPE, text=True)
    tracker = helper(project, "checkpoints")
    tracker.suspend()
    project.write("go")
    next(line for line in guard.stderr if "has ended" in line)
    return guard, tracker


@pytest.mark.slow
def test_a_rerun_does_not_overwrite_saves_that_a_cut_left_unrecorded(project):
    body = """
        note("ready")
        until("go")
        save("out/step-1.pt", step=1, seed=int(os.path.exists("again")))
    """
    guard, _ = end_with_a_slow_tracker(project, body, "--name", "first")
    guard.terminate()
    assert "Its last saves will be recorded" in guard.communicate()[1]

    project.write("again")
    assert "the store now keeps its 1 checkpoint" in project.guard("exec", "train.py").stderr
    project.guard("store", "checkout", "first", "--to", "back.pt")
    assert (project.path / "back.pt").read_bytes() == torch_bytes(step=1, optimizer=True, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("is_compressing", [True, False])
def test_a_signal_after_the_scripts_end_stops_compression_and_loses_nothing(
    project, is_compressing
):
    body = f"""{LARGE}note("ready")
until("go")
for step in (1, 2, 3):
    save(f"step-{{step}}.pt", step=step, seed=step)
"""
    repository = Repository(project.runs_dir)
    repository.create()
    with repository.update_lock():  # no compression can finish, so guard must end without it
        guard, tracker = end_with_a_slow_tracker(project, body, "--keep", "all")
        if is_compressing:
            tracker.resume()
            wait_for(lambda: in_store(project, "staging"))
            guard.terminate()
        else:
            guard.send_signal(signal.SIGHUP)  # it cuts nothing short, like an early SIGTERM
            tracker.resume()
        said = guard.communicate(timeout=60)[1]
    assert ("cut short while storing or compressing" in said) == is_compressing
    assert (guard.returncode, outcome(project)) == (0, ("completed", None))
    assert stored_steps(project) == [1, 2, 3]
    assert len(in_store(project, "plain")) == len(project.manifest()["artifact_hashes"]) == 3
    project.guard("verify")

    saved = {
        step: (project.path / f"step-{step}.pt").rename(project.path / f"{step}")
        for step in (1, 2, 3)
    }
    for step, original in saved.items():
        project.guard("store", "checkout", f"train@{step}")
        assert (project.path / f"step-{step}.pt").read_bytes() == original.read_bytes()
    project.guard("store", "gc")
    assert in_store(project, "plain") + in_store(project, "staging") == []
    assert project.json("store", "fsck") == {"versions": 3, "damage": []}
