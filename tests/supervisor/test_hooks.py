import json
import os

from guard.core.clock import stamp
from guard.runs.messages import WarningMessage
from guard.runs.records import Event, Manifest
from guard.runs.run import RunFolder
from guard.supervisor.hooks import Hooks

from support.records import make_run
from support.trainers import IDLE, finish, script, start, wait_frozen, wait_warning
from support.waiting import wait_for


def heard(project):
    path = project.path / "heard"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_events_arrive_in_order_as_json_and_are_never_pasted_into_a_shell(project):
    name = "$(touch pasted); `touch pasted`"
    hooks = [f"--on={event}=cat >> heard" for event in ("started", "checkpoint", "failed", "ended")]
    hooks += ["--on", "completed=touch completed"]
    script(project, "save('a.pt'); sys.exit(3)")
    project.guard("exec", "--name", name, *hooks, "train.py", expect=3)
    assert [event["event"] for event in heard(project)] == ["started", "checkpoint", "ended"]
    last = heard(project)[-1]
    assert (last["name"], last["state"], last["exit_code"]) == (name, "failed", 3)
    assert not (project.path / "pasted").exists()
    assert not (project.path / "completed").exists()


def test_a_stuck_or_failing_hook_delays_no_pause(project):
    stuck = "started=until [ -e end ]; do sleep 0.05; done"
    guard = start(project, IDLE, "--on", stuck, "--on", "paused=exit 7")
    project.guard("pause")
    wait_frozen(project)
    wait_warning(project, "a hook for paused exited with status 7")
    project.guard("resume")
    finish(project, guard)


def test_the_keeper_tells_of_a_lost_run_and_no_stuck_hook_outlives_it(project):
    guard = start(project, IDLE, "--on=lost=cat >> heard", "--on=started=touch hooked; sleep 600")
    project.wait_file("hooked")
    guard.kill()
    assert wait_for(lambda: heard(project))[0]["kind"] == "guard_died"
    wait_for(lambda: not project.processes())


def test_a_hooks_command_stays_out_of_the_record(project):
    project.guard("exec", "--on", "ended=false https://hooks.example.org/T0/swordfish", "true")
    files = (path for path in project.latest.rglob("*") if path.is_file())
    assert not any(b"swordfish" in path.read_bytes() for path in files)


def test_a_hook_that_has_fallen_far_behind_still_hears_of_the_end(project):
    run, troubles = make_run(project), []
    command = "until [ -e go ]; do sleep 0.05; done; cat >> heard"
    hooks = Hooks([("all", command)], run, project.env, troubles.append)
    for name in [*["checkpoint"] * 110, "ended"]:
        hooks.fire(Event(time="", attempt=1, event=name, message=""), run.read_manifest())
    project.write("go")
    hooks.wait()
    assert heard(project)[-1]["event"] == "ended" and "cannot keep up" in str(troubles)


def test_an_event_larger_than_a_pipe_reaches_one_hook_and_may_be_ignored_by_another(tmp_path):
    said = []
    commands = [("all", "cat > event.json"), ("all", "true"), ("all", "not\0possible")]
    hooks = Hooks(commands, RunFolder(tmp_path), os.environ, said.append)
    manifest = Manifest(
        run_id="a", name="a", state="running", command=[], cwd=str(tmp_path), started_at=stamp()
    )
    hooks.fire(Event(time=stamp(), attempt=1, event="warning", message="x" * 300_000), manifest)
    hooks.wait()
    assert len(json.loads((tmp_path / "event.json").read_text())["message"]) == 300_000
    [warning] = [message for message in said if isinstance(message, WarningMessage)]
    assert "could not be run (ValueError)" in warning.message
