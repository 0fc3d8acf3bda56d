import json
import shlex
import shutil
import signal
import subprocess

import pytest

from support.checkpoint_files import torch_bytes
from support.resumable import RESUME_ARGS, contents, started_from, starts, trainer
from support.trainers import good_steps, script
from support.waiting import wait_for


@pytest.mark.slow
def test_a_live_parent_is_refused_unless_the_branch_is_sent_elsewhere(project):
    project.start("exec", "--name", "base", *RESUME_ARGS, trainer(project, "hold-3"))
    wait_for(lambda: project.status() and good_steps(project) == [1, 2])
    parent, before = project.latest, contents(project.path / "out")
    assert "could overwrite what is in out" in project.guard("branch", expect=125).stderr
    assert "over the existing" in project.guard("branch", "--dry-run", "--in-place").stdout

    asked = "base@1", "--output-args", "--out {output_dir}", "--", "--steps", 2, "--seed", 9
    plan = project.guard("branch", "--dry-run", *asked).stdout
    assert f"--out {project.runs_dir}/NEW_RUN/output" in plan
    assert "Writes to   guard-runs/NEW_RUN/output" in plan
    assert project.latest == parent

    project.guard("branch", *asked)
    sha256 = project.manifest(parent)["checkpoints"][0]["sha256"]
    assert project.manifest()["parent"] == {
        "run_id": parent.name,
        "kind": "branch",
        "step": 1,
        "checkpoint_sha256": sha256,
    }
    assert (project.manifest()["name"], good_steps(project)) == ("base-branch", [2])
    assert starts(project)[1]["argv"][1] == str(project.latest / "inputs/checkpoint/step-1.pt")
    assert list(contents(project.latest / "output")) == ["step-2.pt"]
    assert contents(project.path / "out") == before


@pytest.mark.slow
def test_what_a_branch_overwrites_or_prunes_is_put_back_even_if_guard_is_killed(project):
    project.guard("exec", "--name", "base", *RESUME_ARGS, trainer(project))
    parent, before = project.latest, contents(project.path / "out")
    project.write("hold-3")
    asked = "base@1", "--", "--prune", "--seed", 9, "--steps", 4
    guard = project.start("branch", *asked, stderr=subprocess.PIPE, text=True)
    advice = next(line for line in guard.stderr if "If guard is killed" in line)
    project.wait_file("holding")
    wait_for(lambda: good_steps(project) == [2])
    assert list(contents(project.path / "out")) == ["step-2.pt"]
    assert "has another run writing" in project.guard("resume", "base@1", expect=125).stderr
    guard.kill()
    project.wait_state("lost")
    assert "guard branch --put-back" in project.guard("show", "base").stdout
    project.guard(*shlex.split(advice.partition("run: guard ")[2]))
    assert contents(project.path / "out") == before
    ours = {"step-2.pt": torch_bytes(step=2, optimizer=True, seed=11)}
    assert contents(project.latest / "output") == ours

    (project.path / "hold-3").unlink()
    project.guard("resume", "base-branch")
    assert started_from(project) == [0, 1, 2]
    assert contents(project.path / "out") == before
    assert contents(project.latest / "output")["step-4.pt"] == torch_bytes(
        step=4, optimizer=True, seed=13
    )
    assert not list(project.runs_dir.glob(f".store/holds/{parent.name}/branch-*"))
    project.guard("verify", "base")
    project.guard("verify", "base-branch")


@pytest.mark.slow
def test_a_redirect_that_may_miss_the_checkpoints_is_not_relied_on(project):
    project.guard("exec", "--name", "base", *RESUME_ARGS, trainer(project), "--out", "out")
    before = contents(project.path / "out")
    said = project.guard("branch", "base@1", "--", "--logdir", "{output_dir}", "--seed", 9).stderr
    assert contents(project.path / "out") == before
    assert "overwrote" not in said
    for option, is_stored in (("--output", True), ("--out", False)):
        asked = "base", "--dry-run", "--output-args", f"{option} {{output_dir}}"
        assert ("stored first" in project.guard("branch", *asked).stdout) == is_stored


@pytest.mark.slow
def test_a_later_run_in_the_same_folder_loses_nothing_to_a_branch_or_a_resume(project):
    project.guard("exec", "--name", "old", *RESUME_ARGS, trainer(project, "crash-2"), expect=3)
    later = "--resume", "out/step-1.pt", "--seed", 50
    project.guard("exec", "--name", "later", "train.py", *later)
    before = contents(project.path / "out")
    project.guard("branch", "old", "--", "--prune", "--steps", 2)
    assert contents(project.path / "out") == before

    assert "the store now keeps its 2 checkpoints" in project.guard("resume", "old").stderr
    assert contents(project.path / "out") != before
    project.guard("store", "checkout", "later@2", "--to", "back.pt")
    assert (project.path / "back.pt").read_bytes() == before["step-2.pt"]


@pytest.mark.slow
def test_a_branch_that_crashes_before_saving_restarts_from_its_copy_by_a_recipe(project):
    body = """
        # exec(open('configurator.py').read())
        given = dict(word[2:].split("=") for word in sys.argv[1:])
        path, init_from = Path(given.get("out_dir", "out"), "ckpt.pt"), given.get("init_from")
        if init_from == 'resume':
            is_first = not os.path.exists("read")
            Path("read").write_bytes(path.read_bytes())
            if is_first:
                os.truncate(path, 500)
                sys.exit(3)
        save(path, step=2 if init_from == 'resume' else 1)
    """
    project.guard("exec", script(project, body), "--init_from=scratch")
    original = (project.path / "out/ckpt.pt").read_bytes()
    project.guard("branch", "--restart", 1)
    assert project.manifest()["command"][1:] == ["--init_from=resume", "--out_dir={output_dir}"]
    assert (project.path / "read").read_bytes() == original
    assert (project.path / "out/ckpt.pt").read_bytes() == original
    assert good_steps(project) == [2]


@pytest.mark.slow
def test_eval_gets_a_copy_and_the_config_and_cannot_harm_the_original(project):
    project.guard("exec", "--name", "base", trainer(project), "--seed", 4, "--api-key", "k3y" * 5)
    parent, before = project.latest, contents(project.path / "out")
    body = """
        Path("weights").write_bytes(Path(sys.argv[1]).read_bytes())
        note("config", Path(sys.argv[2]).read_text())
        os.remove("out/step-1.pt")
        print("val_loss=0.25")
        sys.exit(4 if sys.argv[3:] == ["--dry-run"] else 5)
    """
    command = script(project, body, "score.py"), "{checkpoint}", "{config}", "--dry-run"
    ended = project.guard("eval", "base@best", "--name", "scored", *command, expect=4)
    assert "failed after" in ended.stderr
    assert "No checkpoint" not in ended.stderr
    manifest = project.manifest()
    assert (project.path / "weights").read_bytes() == before["step-3.pt"]
    config = json.loads((project.path / "config").read_text())
    assert config == project.manifest(parent)["config"] | {"api_key": None}
    assert (config["seed"], config["out"]) == (4, "out")
    assert (manifest["name"], manifest["seed"]) == ("scored", 4)
    assert (manifest["parent"]["run_id"], manifest["parent"]["kind"]) == (parent.name, "eval")
    assert manifest["metrics"]["val_loss"] == 0.25
    assert contents(project.path / "out") == before
    assert not (project.latest / "inputs/checkpoint").exists()


@pytest.mark.slow
def test_putting_back_that_fails_after_ctrl_c_says_how_to_finish_it(project):
    project.guard("exec", "--name", "base", *RESUME_ARGS, trainer(project), "--steps", 2)
    out, before = project.path / "out", contents(project.path / "out")
    project.write("hold-3")
    guard = project.start("branch", "--", "--steps", 3, stderr=subprocess.PIPE, text=True)
    project.wait_file("holding")
    shutil.rmtree(out)
    out.write_text("in the way")
    guard.send_signal(signal.SIGINT)
    advice = guard.communicate()[1].partition("To try again: guard ")[2]
    out.unlink()
    project.guard("store", "gc")
    project.guard(*shlex.split(advice))
    assert contents(out) == before
