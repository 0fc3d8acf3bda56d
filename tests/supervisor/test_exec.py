import hashlib
import json
import os
import signal
import subprocess
import sys

import pytest

from support.project import GUARD
from support.trainers import IDLE, SAVER, finish, good_steps, outcome, script, start
from support.waiting import wait_for


def test_the_script_keeps_its_arguments_stdin_and_exit_status(project):
    script(project, "import json; print(json.dumps([sys.argv[1:], input()])); sys.exit(3)")
    arguments = ["--help", "--max-ram", "--", "a b", "", "{x}", "${run_id}", "{run_id}"]
    with project.write("typed", "a line\n").open() as typed:
        result = project.guard("exec", "train.py", *arguments, stdin=typed, expect=3)
    assert json.loads(result.stdout) == [[*arguments[:-1], project.latest.name], "a line"]
    assert outcome(project) == ("failed", "exit")
    assert project.manifest()["exit_code"] == 3


def test_a_completed_run_leaves_a_whole_record_and_nothing_else(project):
    script(project, "save(sys.argv[1] + '/step-5.pt'); print(os.environ['GUARD_OUTPUT_DIR'])")
    result = project.guard("exec", "--name", "My Run!", "train.py", "{output_dir}")
    run, manifest = project.latest, project.manifest()
    assert run.name.endswith("__my-run__nogit")
    assert result.stdout == (run / "output.log").read_text() == f"{run}/output\n"
    sha256 = hashlib.sha256((run / "output/step-5.pt").read_bytes()).hexdigest()
    assert manifest["artifact_hashes"] == {"output/step-5.pt": sha256}
    assert (manifest["state"], manifest["reason"], manifest["exit_code"]) == ("completed", None, 0)
    assert manifest["warnings"] == []
    assert project.status()["state"] == project.record("status.jsonl")[-1]["state"] == "completed"
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=run, check=True)
    assert project.processes() == []


@pytest.mark.parametrize(
    ("name", "status", "expected"),
    [
        ("KILL", 137, ("failed", "signal")),
        ("TERM", 143, ("interrupted", "signal")),
        ("INT", -signal.SIGINT, ("interrupted", "user")),
    ],
)
def test_death_by_a_signal_passes_through(project, name, status, expected):
    project.guard("exec", "sh", "-c", f"kill -{name} $$", expect=status)
    assert outcome(project) == expected


@pytest.mark.slow
def test_the_child_starts_with_the_signals_and_descriptors_that_guard_was_given(project):
    look = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"
    bare, guarded = (
        subprocess.check_output(
            ["nohup", *prefix, "sh", "-c", look], cwd=project.path, env=project.env
        )
        for prefix in ([], [GUARD, "exec"])
    )
    assert guarded == bare


def test_signals_reach_the_script_once_whether_sent_to_guard_or_its_group(project):
    guard = start(
        project,
        """
        heard = []
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, lambda n, _: (heard.append(n), note(f"heard{len(heard)}")))
        note("ready")
        until("end")
        note("all", heard)
        """,
    )
    sent = [(os.kill, 2), (os.killpg, 2), (os.kill, 10), (os.killpg, 1)]
    for count, (send, number) in enumerate(sent, 1):
        send(guard.pid, number)
        project.wait_file(f"heard{count}")
    project.write("end")
    assert guard.wait() == 0
    assert (project.path / "all").read_text() == "[2, 2, 10, 1]"


def test_sigterm_to_guards_whole_group_is_a_graceful_stop(project):
    guard = start(project, SAVER)
    os.killpg(guard.pid, signal.SIGTERM)
    assert guard.wait() == 0
    assert outcome(project) == ("interrupted", "signal")
    assert good_steps(project) == [7]


def test_a_reader_never_sees_a_partial_record(project):
    guard = start(
        project,
        """
        note("ready")
        for step in range(60):
            save(f"{os.environ['GUARD_OUTPUT_DIR']}/step-{step}.pt")
            time.sleep(0.03)
        """,
    )
    run, seen = project.latest, set()
    while guard.poll() is None:
        for name in ("status.json", "manifest.json"):
            seen.add(json.dumps(json.loads((run / name).read_bytes())))
    assert len(seen) > 3
    assert good_steps(project) == list(range(60))


def test_runs_started_together_differ_and_must_then_be_named(project):
    script(project, IDLE)
    guards = [project.start("exec", "train.py") for _ in range(2)]
    runs = wait_for(lambda: len(found := [*project.runs_dir.glob("2*/status.json")]) == 2 and found)
    refusal = project.guard("stop", expect=2).stderr
    assert all(status.parent.name in refusal for status in runs)
    project.guard("stop", runs[0].parent)
    assert project.manifest(runs[1].parent)["state"] == "running"
    project.guard("stop")
    assert [guard.wait() for guard in guards] == [143, 143]


def test_run_folders_leave_the_repository_clean(project):
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    project.guard("exec", "true")
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=project.path) == b""


def test_a_secret_that_an_exception_repeats_stays_out_of_the_record(project):
    script(project, "raise ValueError('.' * 180 + sys.argv[2] * 20)")
    project.guard("exec", "train.py", "--hub_token", "swordfish42", expect=1)
    assert "ValueError" in project.manifest()["reason"]["message"]
    files = (path for path in project.latest.rglob("*") if path.is_file())
    assert [path.name for path in files if b"sword" in path.read_bytes()] == ["output.log"]


def test_the_supervisor_loads_nothing_heavy(project):
    guard = start(project, IDLE)
    with open(f"/proc/{guard.pid}/maps") as maps:
        mapped = maps.read()
    assert "msgspec" in mapped
    assert not any(name in mapped for name in ("numpy", "torch", "zstandard", "psutil"))
    finish(project, guard)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["missing.py"], 127, "no such script"),
        (["no-such-command"], 127, "command not found"),
        (["./plain"], 126, "chmod +x"),
        (["./orphan"], 127, "#! line"),
        (["--max-ram", "8", "true"], 2, "has no unit"),
        (["--max-rom", "8G", "true"], 2, "--max-ram"),
        (["--gpu-resume-temp", "85", "true"], 2, "must be under --gpu-pause-temp"),
        (["--input", "nowhere", "true"], 2, "no such file"),
        (["--runs-dir", "plain/runs", "true"], 125, "cannot write to"),
        (["--max-system-ram", "1M", "true"], 124, "--wait"),
    ],
)
def test_bad_input_gets_one_line_and_no_run_folder(project, arguments, status, words):
    project.write("plain")
    project.write("orphan", "#!/no/such/interpreter\n").chmod(0o755)
    result = project.guard("exec", *arguments, expect=status)
    assert words in result.stderr
    assert result.stderr.count("\n") == 1
    assert not project.runs_dir.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_only_the_owner_can_control_a_run(project):
    guard = start(project, IDLE)
    stranger = """
import os, sys
from pathlib import Path
from guard.runs.run import RunFolder
from guard.supervisor.control import ask
supervisor = RunFolder(Path(sys.argv[1])).read_manifest().attempts[-1].supervisor
os.setuid(65534)
ask(supervisor, "kill")
"""
    result = subprocess.run([sys.executable, "-c", stranger, project.latest], capture_output=True)
    assert b"only the run's owner" in result.stderr
    finish(project, guard)
