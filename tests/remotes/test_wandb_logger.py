import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from guard.remotes.wandb.sdk import SdkProcess, sdk_environment
from guard.supervisor.job import wandb_variables

from support import resumable
from support.project import BIN
from support.trainers import script
from support.waiting import wait_for
from support.wandb_project import files_with, leftovers, serving
from support.wandb_server import KEY, TARGET

EXEC = ("exec", "--wandb", TARGET)
WAITER = """
print("step=1 loss=0.5")
until("go")
print("step=2 loss=0.25")
"""
OWN_WANDB = """
import wandb
until("joined")
run = wandb.init(project="mine", entity="me", id="own", name="chosen", config={"lr": 1})
run.config.seed = 7
for step in (10, 20, 5):
    print(f"step={step} loss={step}")
    wandb.log({"loss": step}, step=step)
run.summary["best"] = 5
run.finish()
note("finished")
until("go")
print("step=30 loss=30")
sys.exit(3)
"""


def without_progress(said):
    """guard says what it is still doing only if the machine is slow."""
    return re.sub(r"guard: the script has ended, and guard is .* cuts that short\.\n", "", said)


@pytest.fixture
def server(project):
    with serving(project) as server:
        yield server


def logged(project, server):
    return wait_for(lambda: server.run(project.latest.name))


def warnings(project):
    events = project.record("events.jsonl")
    return [e["message"] for e in events if e["event"] == "warning" and e["kind"] == "wandb"]


def start_and_join(project, server, trainer):
    guard = project.start(*EXEC, trainer, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: logged(project, server).history, timeout_s=120)
    return guard, logged(project, server)


def assert_each_row_came_once(run):
    count = len(run.column("guard/attempt"))
    assert run.column("guard_run/row") == list(range(1, count + 1))


@pytest.mark.slow
def test_a_resumed_run_is_one_wandb_run_with_each_record_once(project, server):
    project.write("c.yaml", "lr: 0.1\nhf_token: hunter2hunter2\nbase: wandb-artifact://a/b/c:v0\n")
    trainer = resumable.trainer(project, "tear-3")
    command = (trainer, "--steps", 4, "--config", "c.yaml", os.fsdecode(b"caf\xe9"))
    project.guard(*EXEC, "--name", "first", *resumable.RESUME_ARGS, *command, expect=3)

    assert "W&B" not in without_progress(project.guard("resume").stderr)
    [run] = server.runs.values()
    assert run is logged(project, server)
    assert (run.name, run.exit_codes) == ("first", [3, 0])
    config = run.config["guard"]["value"]
    assert config["config"]["lr"] == 0.1
    assert config["command"][-1] == "caf\\udce9"
    assert "hunter2" not in repr(run)
    assert run.column("guard/attempt", "guard/step", "guard/loss") == [
        *[(1, 1, 1.0), (1, 2, 0.5), (1, 3, 0.333)],
        *[(2, 3, 0.333), (2, 4, 0.25)],
    ]
    assert run.summary["guard_run/superseded"] == "attempt 1: steps 3 to 3"
    assert run.summary["guard_run/state"] == "completed"
    events = [f"{e['event']}: {e['message']}" for e in project.record("events.jsonl")]
    assert run.column("guard_run/event") == events
    assert len(run.streamed("output.log")) == len(events)
    readings = [status["ram_bytes"] for status in project.record("status.jsonl")]
    assert run.column("guard_readings/ram_bytes") == [r for r in readings if r is not None]
    assert len(run.column("guard_readings/elapsed_s")) == len(readings)
    assert_each_row_came_once(run)
    assert leftovers(project) == files_with(project.runs_dir, KEY) == []


@pytest.mark.slow
def test_a_script_that_uses_wandb_itself_shares_the_run(project, server):
    guard, run = start_and_join(project, server, script(project, OWN_WANDB))
    project.write("joined")
    project.wait_file("finished")
    assert run.exit_codes == []
    project.write("go")

    assert guard.wait() == 3
    assert list(server.runs.values()) == [run]
    assert (run.name, run.exit_codes) == ("chosen", [3])
    assert run.column("loss") == [10, 20, 5]
    assert run.column("guard/loss") == [10, 20, 5, 30]
    assert (run.config["lr"], run.config["seed"]) == ({"value": 1}, {"value": 7})
    assert "guard" in run.config
    assert (run.summary["best"], run.summary["guard/loss"]) == (5, 30)
    assert_each_row_came_once(run)
    assert project.processes() == files_with(project.runs_dir, KEY) == []


@pytest.mark.parametrize("fault", ["loses_replies", pytest.param("down", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_outage_gets_one_warning_and_loses_or_repeats_nothing(project, server, fault):
    setattr(server, fault, True)
    guard = project.start(*EXEC, script(project, WAITER), stderr=subprocess.PIPE, text=True)
    wait_for(lambda: warnings(project), timeout_s=120)
    setattr(server, fault, False)
    project.write("go")

    assert without_progress(guard.communicate()[1]).count("W&B") == 1
    assert guard.returncode == 0
    run = logged(project, server)
    assert (run.column("guard/loss"), run.exit_codes) == ([0.5, 0.25], [0])
    assert_each_row_came_once(run)


@pytest.mark.slow
def test_what_an_attempt_could_not_send_goes_with_the_next(project, server):
    trainer = script(project, 'print("step=1 loss=nan")\nsys.exit(not os.path.exists("go"))')
    server.down = True
    said = project.guard(*EXEC, trainer, expect=1).stderr
    assert said.count("W&B cannot be reached") == 1
    server.down = False
    project.write("go")
    project.guard("resume", "--self-resuming")

    run = logged(project, server)
    assert [math.isnan(loss) for loss in run.column("guard/loss")] == [True, True]
    assert_each_row_came_once(run)


@pytest.mark.slow
def test_a_copy_of_the_run_that_lacks_the_account_repeats_nothing(project, server):
    project.guard(*EXEC, *resumable.RESUME_ARGS, resumable.trainer(project, "crash-2"), expect=3)
    (project.latest / "wandb.json").unlink()
    project.guard("resume")
    assert logged(project, server).column("guard/step") == [1, 2, 3]
    assert_each_row_came_once(logged(project, server))


@pytest.mark.slow
def test_a_backlog_of_several_deliveries_arrives_whole(project, server):
    trainer = """
    with open(os.environ["GUARD_OUTPUT_DIR"] + "/metrics.csv", "w") as f:
        f.write("step,loss\\n" + "".join(f"{step},{1 / step}\\n" for step in range(1, 12001)))
    """
    project.guard(*EXEC, script(project, trainer))
    run = logged(project, server)
    assert (run.column("guard/step"), run.exit_codes) == (list(range(1, 12001)), [0])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong key", "W&B does not accept the API key"),
        ("no key", "there is no W&B API key"),
        ("no extra", 'pip install ".[wandb]"'),
        pytest.param("short key", "W&B does not accept the API key", marks=pytest.mark.slow),
        pytest.param("entity", "W&B denies access", marks=pytest.mark.slow),
        pytest.param("silence", "W&B cannot be reached", marks=pytest.mark.slow),
        pytest.param("no server", "W&B cannot be reached", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_one_clear_line_and_the_run_completes(project, server, fault, cause):
    key = {"wrong key": "wrong" * 8, "short key": "tooshort"}.get(fault, KEY)
    project.env["WANDB_API_KEY"] = key
    server.silent = fault == "silence"
    if fault == "no key":
        del project.env["WANDB_API_KEY"]
    elif fault == "no server":
        server.close()
    elif fault == "no extra":
        absent = project.write("../absent/wandb.py", "raise ModuleNotFoundError(name='wandb')")
        project.env["PYTHONPATH"] = str(absent.parent)
    target = "others/tests" if fault == "entity" else TARGET

    said = project.guard("exec", "--wandb", target, "true").stderr

    [warning] = [line for line in said.splitlines() if "warning" in line]
    assert cause in warning
    assert key not in said
    assert project.manifest()["state"] == "completed"
    assert leftovers(project) == files_with(project.runs_dir, key) == []


@pytest.mark.slow
def test_killing_guard_leaves_nothing_of_the_sdk(project, server):
    guard, _ = start_and_join(project, server, script(project, WAITER))
    assert leftovers(project)
    guard.kill()
    wait_for(lambda: not leftovers(project))


@pytest.mark.slow
def test_offline_the_whole_run_is_written_for_wandb_sync(project, server):
    project.env["WANDB_MODE"] = "offline"
    project.guard(*EXEC, script(project, 'print("step=1 loss=0.5")'))

    [file] = (project.latest / "offline-wandb").glob("*.wandb")
    assert b"guard/loss" in file.read_bytes()
    assert server.runs == {}
    assert leftovers(project) == files_with(project.runs_dir, KEY) == []


@pytest.mark.slow
def test_a_resumed_offline_run_syncs_without_its_superseded_metrics(project, server):
    project.env["WANDB_MODE"] = "offline"
    project.guard(*EXEC, *resumable.RESUME_ARGS, resumable.trainer(project, "tear-2"), expect=3)
    project.guard("resume")
    del project.env["WANDB_MODE"]
    command = [BIN / "wandb", "sync", project.latest / "offline-wandb"]
    subprocess.run(command, env=project.env, cwd=project.path, check=True, timeout=120)

    run = logged(project, server)
    assert run.column("guard/attempt", "guard/step") == [(1, 1), (2, 2), (2, 3)]
    assert run.exit_codes == [0]


@pytest.mark.parametrize(
    "own",
    [
        {"WANDB_MODE": "offline"},
        {"WANDB_MODE": " Disabled"},
        {"WANDB_RUN_ID": "mine"},
        {"WANDB_SWEEP_ID": "sweep"},
    ],
)
def test_a_script_that_was_given_another_place_to_log_keeps_it(own):
    assert wandb_variables(TARGET, "id", "name", {})
    assert wandb_variables(TARGET, "id", "name", own) == {}


def test_the_sdk_reports_nothing_of_its_own_whatever_the_user_has_set():
    users = {"WANDB_ERROR_REPORTING": "true", "WANDB_SERVICE": "theirs", "WANDB_TAGS": "a"}
    environment = sdk_environment(users, Path("/scratch"))
    assert environment["WANDB_ERROR_REPORTING"] == "false"
    for part in ("STATS", "META", "MACHINE_INFO"):
        assert environment[f"WANDB_X_DISABLE_{part}"] == "true"
    assert (environment.get("WANDB_SERVICE"), environment["WANDB_TAGS"]) == (None, "a")


def test_an_abandoned_temporary_folder_goes_and_one_in_use_stays(tmp_path):
    code = f"""
import json, os
from {SdkProcess.__module__} import SdkProcess
in_use, abandoned = SdkProcess().scratch, os.environ["TMPDIR"] + "/guard-wandb-old"
os.mkdir(abandoned)
for folder in (in_use, abandoned):
    os.utime(folder, (0, 0))
print(json.dumps([in_use.name, SdkProcess().scratch.name]))
"""
    kept = subprocess.check_output([sys.executable, "-c", code], env={"TMPDIR": str(tmp_path)})
    assert sorted(os.listdir(tmp_path)) == sorted(json.loads(kept))
