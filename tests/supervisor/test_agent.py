"""The agent loads wherever it can and does no harm, and guard records what it reports."""

import json
import shutil
import subprocess
import sys

import pytest

from support.project import GUARD
from support.stepper import finish, stepper, stop, train
from support.trainers import script
from support.waiting import wait_for

HAS_AGENT = "import sys; print('_guard_agent' in sys.modules)"


def test_the_users_own_sitecustomize_runs_and_the_path_is_as_it_was(project):
    project.write("site/sitecustomize.py", "MINE = 1")
    project.env["PYTHONPATH"] = str(project.path / "site")
    project.write("a.py", "import sitecustomize, sys; print(sitecustomize.MINE, sys.path)")
    with_agent = project.guard("exec", "a.py").stdout
    assert with_agent.startswith("1 [")
    assert with_agent == project.guard("exec", "--no-agent", "a.py").stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["python"], "True"),
        (["python", "-I"], "False"),
        (["--no-agent", "python"], "False"),
        (["env", "GUARD_AGENT=/nowhere", "python"], "True"),
        ([GUARD, "exec", "python"], "True"),
        ([GUARD, "exec", "--no-agent", "python"], "False"),
    ],
)
def test_where_the_agent_loads(project, command, expected):
    result = project.guard("exec", *command, "-c", HAS_AGENT)
    assert result.stdout.strip() == expected
    assert "warning" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("version", ["python=3.9", "python"], ids=["oldest", "newest"])
def test_the_agent_works_on_each_python_without_guard(project, tmp_path, version):
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        pytest.skip("needs micromamba, mamba or conda")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "-qy", "-p", tmp_path / "env", *channel, version], check=True)
    set_up = "import random; random.seed(5)"
    guard = train(project, "exec", "--python", tmp_path / "env", stepper(project, set_up))
    assert "train.py" in project.guard("stack").stdout
    stop(project, guard)
    assert "resumed exactly" in finish(project).stderr
    manifest = project.manifest()
    assert (manifest["config"]["steps"], manifest["seed"], manifest["warnings"]) == (10**6, 5, [])


def test_a_script_under_uv_run_is_stopped_and_resumed(project):
    command = [
        pytest.importorskip("uv").find_uv_bin(),
        "run",
        "--no-project",
        "--offline",
        "--python",
        sys.executable,
    ]
    stop(project, train(project, "exec", *command, stepper(project)))
    assert "resumed exactly" in finish(project).stderr


def test_a_nested_guard_has_its_own_agent(project):
    project.guard("exec", GUARD, "exec", "--runs-dir", "inner", stepper(project), "--steps", 3)
    assert project.status(project.path / "inner/latest")["step"] == 3
    assert (project.status()["step"], project.manifest()["config"].get("resume", 0)) == (None, 0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_workers_run_as_ever_and_do_not_count_as_trainers(project, method):
    set_up = f"""
import multiprocessing
def after_step(step):
    if step % 10 == 2:
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            assert pool.map(abs, [-step]) == [step]
if __name__ == "__mp_main__":
    args.steps, this = 0, trainer.Trainer()
    this.begin = lambda *_: None
    resume.take_part = lambda: None
"""
    stop(project, train(project, "exec", stepper(project, set_up)))
    said = stop(project, train(project, "resume"))
    assert "resumed exactly" in said
    assert "warning" not in said


@pytest.mark.slow
def test_no_agent_and_the_hash_seed_hold_for_every_attempt(project):
    project.write("a.py", f"{HAS_AGENT}; print(hash('text')); sys.exit(3)")
    for options in ([], ["--no-agent"]):
        first = project.guard("exec", "--self-resuming", *options, "a.py", expect=3).stdout.split()
        second = project.guard("resume", expect=3).stdout.split()
        assert first[0] == second[0] == str(not options)
        assert (first[1] == second[1]) == (not options)
    project.env["PYTHONHASHSEED"] = "7"
    assert project.guard("exec", "printenv", "PYTHONHASHSEED").stdout == "7\n"


def test_a_fault_in_the_agent_gives_one_warning_and_the_script_runs_on(project):
    body = """
    from _guard_agent import faults
    for _ in range(3):
        if os.fork() == 0:
            faults.guarded(lambda: 1 / 0)()
            os._exit(0)
        os.wait()
    """
    project.guard("exec", script(project, body))
    [warning] = project.manifest()["warnings"]
    assert "guard's agent met an error (ZeroDivisionError" in warning
    assert "1 / 0" in (project.latest / "guard-errors.log").read_text()


def test_defaults_and_the_seed_are_recorded_without_secrets_and_do_not_fail_a_replay(project):
    body = """
    import argparse, random
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--out")
    parser.add_argument("--began", default=time.time())
    parser.add_argument("--note", default="logs in with " + "hunter2" * 3)
    parser.add_argument("--api-key", default="hunter2" * 3)
    args = parser.parse_args()
    random.seed(1234)
    save(args.out + "/final.pt")
    """
    project.guard("exec", script(project, body), "--batch-size", 4, "--out", "{output_dir}")
    manifest = project.manifest()
    assert manifest["config"].pop("began") > 0
    assert manifest["config"] == {
        "lr": 0.1,
        "batch_size": 4,
        "out": "{output_dir}",
        "note": "logs in with <redacted>",
        "api_key": "<redacted>",
    }
    assert manifest["seed"] == 1234
    project.guard("replay")


def test_a_hydra_app_has_its_composed_config_and_its_seed(project):
    pytest.importorskip("hydra")
    project.write("conf/config.yaml", "{defaults: [_self_, optim: adam], seed: 3, out: '${seed}x'}")
    project.write("conf/optim/adam.yaml", "{lr: 0.1, betas: [0.9, 0.99]}")
    body = """
    import hydra
    hydra.main("conf", "config", version_base=None)(lambda config: print(config.out))()
    """
    assert project.guard("exec", script(project, body), "optim.lr=0.5").stdout == "3x\n"
    manifest = project.manifest()
    optim = {"lr": 0.5, "betas": [0.9, 0.99]}
    assert manifest["config"] == {"optim": optim, "seed": 3, "out": "${seed}x"}
    assert (manifest["seed"], manifest["warnings"]) == (3, [])


ORBAX = """
import numpy, orbax.checkpoint as ocp
manager = ocp.CheckpointManager(os.path.abspath("out"))
done = ocp.CheckpointManager(os.path.abspath(sys.argv[1])).latest_step() or 0
print("after", done)
manager.save(done + 1, args=ocp.args.StandardSave({"w": numpy.ones(4), "opt_state": numpy.ones(4)}))
manager.wait_until_finished()
sys.exit(3)
"""


@pytest.mark.soak
def test_an_orbax_script_needs_no_flag_if_it_looks_where_it_saves(project):
    pytest.importorskip("orbax.checkpoint")
    project.guard("exec", script(project, ORBAX), "out", expect=3)
    assert project.guard("resume", expect=3).stdout == "after 1\n"
    shutil.rmtree(project.path / "out")
    project.guard("exec", "train.py", "pretrained", expect=3)
    assert "--self-resuming" in project.guard("resume", expect=125).stderr


def test_a_reported_save_is_the_runs_and_has_its_step(project):
    set_up = """
def after_step(step):
    if step == 4:
        save("next.bin")
        this.report_save("next.bin")
        os.rename("next.bin", "model.pt")
"""
    project.guard("exec", stepper(project, set_up), "--steps", 6)
    [checkpoint] = project.manifest()["checkpoints"]
    assert (checkpoint["evidence"], checkpoint["step"]) == ("agent", 4)
    original = project.latest.name
    project.guard("exec", "--no-agent", script(project, "save('model.pt')", "bare.py"))
    project.guard("verify", original, "latest", "--ignore", "code,config")


def test_reported_metrics_replace_the_same_ones_that_are_printed(project):
    set_up = """
from _guard_agent import reports
def after_step(step):
    reports.send("metrics", step=step, values={"loss": 1 / step})
    print(f"step={step} loss={1 / step:.2f}")
"""
    project.guard("exec", stepper(project, set_up), "--steps", 4)
    points = [(p["step"], p["loss"], p["source"]) for p in project.record("metrics.jsonl")]
    assert points == [(step, 1 / step, "agent") for step in range(1, 5)]


def test_status_and_top_show_the_pace(project):
    set_up = "def after_step(step): this.wait_s += 0.005"
    train(project, "exec", stepper(project, set_up))
    status = wait_for(lambda: project.status()["eta_s"] and project.status())
    assert status["step"] > 1
    assert 0 < status["steps_per_s"] <= 50
    assert status["eta_s"] == pytest.approx(10**6 / status["steps_per_s"], rel=0.01)
    assert status["data_wait_fraction"] == pytest.approx(status["steps_per_s"] * 0.005, abs=0.002)
    for command in ("status", "top"):
        assert "steps/s" in project.guard(command).stdout
    assert "waiting for data" in project.guard("status").stdout


RANKS = """
import ctypes
def reduce():
    ctypes.PyDLL(None).pause()  # in C, and holding the GIL
def load():
    until("never")
note("ready" + os.environ["RANK"])
while True:
    load() if os.environ["RANK"] == "1" else reduce()
"""


@pytest.mark.slow
def test_stack_and_a_stall_name_the_line_and_the_rank_that_differs(project):
    script(project, RANKS)
    project.write("all.sh", "for n in 0 1 2; do RANK=$n python train.py & done; sleep 60 & wait")
    guard = project.start("exec", "--stall-timeout", "6s", "bash", "all.sh")
    for rank in range(3):
        project.wait_file(f"ready{rank}")
    stacks = project.json("stack")
    innermost = [(stack["rank"], stack["frames"][-1]["function"]) for stack in stacks]
    assert innermost == [(0, "reduce"), (1, "until"), (2, "reduce")]

    assert guard.wait() == 124
    shown = " ".join(project.guard("show").stdout.split())
    line = stacks[0]["frames"][-1]["line"]
    assert f"rank 0, rank 2 are at train.py:{line} in reduce; rank 1 differs, and is at" in shown


def test_stack_signals_nothing_that_lacks_the_agent(project):
    for options, why in (([], "has loaded guard's agent"), (["--no-agent"], "without guard's")):
        guard = project.start("exec", *options, "python", "-I", "-c", "import time; time.sleep(60)")
        project.wait_state("running")
        assert why in project.guard("stack", expect=1).stderr
        project.guard("stop")
        assert guard.wait() == 143


@pytest.mark.slow
def test_a_run_that_waits_for_data_and_then_hangs_while_it_prints_is_reported(project):
    set_up = """
def after_step(step):
    began_s = time.monotonic()
    time.sleep(0.1)
    this.wait_s += time.monotonic() - began_s
    while os.path.exists("hang"):
        print("still here")
        time.sleep(0.1)
"""
    train(project, "exec", stepper(project, set_up))
    [warning] = wait_for(lambda: project.manifest()["warnings"])
    assert "waits for data" in warning
    project.write("hang")
    hang = wait_for(lambda: project.manifest()["attempts"][0]["hang"])
    step = project.status()["step"]  # the last that was reported, and perhaps not the last made
    assert hang["why"] == f"its steps ceased within a second of step {step}"
    assert "after_step" in json.dumps(hang["stacks"])
    assert "in after_step" in " ".join(project.guard("status").stdout.split())
    (project.path / "hang").unlink()
    wait_for(lambda: project.manifest()["attempts"][0]["hang"] is None)


def test_a_seeding_function_stays_the_one_that_its_module_has(project):
    body = """
    import pickle, random
    from random import seed
    seed(1)
    assert pickle.loads(pickle.dumps(seed)) is random.seed
    """
    project.guard("exec", project.write("train.py", body))
    assert project.manifest()["seed"] == 1
