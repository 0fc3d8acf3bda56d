import shlex
import subprocess
import sys

import pytest

from support.checkpoint_files import torch_bytes, write_torch
from support.resumable import RESUME_ARGS, contents, started_from, starts, trainer
from support.trainers import good_steps, outcome, script
from support.waiting import wait_for

TOKEN = "hf_" + "a1B2" * 9


@pytest.mark.slow
def test_a_script_that_cannot_be_told_is_refused_with_a_command_that_works(project):
    write_torch(project.path / "old.pt", step=0)
    command = trainer(project, "tear-3"), "--resume", "old.pt", "--steps", 4
    project.guard("exec", "--max-ram", "1G", "--grace", "7", *command, expect=3)
    torn = (project.path / "out/step-3.pt").read_bytes()
    refusal = project.guard("resume", expect=125).stderr
    [advice] = [line.strip() for line in refusal.splitlines() if "--resume-args" in line]
    assert advice in project.guard("show").stdout
    assert started_from(project) == [0]

    project.guard(*shlex.split(advice)[1:], "--max-ram", "2G")
    manifest, resume_point = project.manifest(), str(project.path / "out/step-2.pt")
    assert starts(project)[1]["argv"] == ["--resume", resume_point, "--steps", "4"]
    assert starts(project)[1]["env"]["GUARD_CHECKPOINT"] == resume_point
    assert [(a["state"], a["resumed_from"]) for a in manifest["attempts"]] == [
        ("failed", None),
        ("completed", 2),
    ]
    assert (manifest["limits"]["max_ram_bytes"], manifest["limits"]["grace_s"]) == (2**31, 7)
    assert manifest["warnings"] == []
    assert good_steps(project) == [1, 2, 3, 4]
    assert contents(project.latest / "set-aside") == {"step-3.pt": torn}
    steps = [(line["step"], "superseded" in line) for line in project.record("metrics.jsonl")]
    assert steps == [(1, False), (2, False), (3, True), (3, False), (4, False)]
    assert "has completed" in project.guard("resume", expect=125).stderr


@pytest.mark.slow
def test_a_checkpoint_that_another_run_overwrote_comes_back_and_neither_run_loses(project):
    command = trainer(project, "crash-2"), "--file", "ckpt.pt", "--resume", "{checkpoint}"
    project.guard("exec", "--name", "first", "--keep", "1", *command, "--steps", 2, expect=3)
    first = project.latest
    assert "--resume" not in starts(project)[0]["argv"]
    project.write("hold-2")
    second = project.start("exec", "--keep", "none", *command, "--seed", 50)
    wait_for(lambda: project.latest != first and good_steps(project) == [1])
    assert "also saves to out/ckpt.pt" in project.guard("resume", "first", expect=125).stderr
    second.terminate()
    second.wait()
    (project.path / "hold-2").unlink()
    theirs, second_run = (project.path / "out/ckpt.pt").read_bytes(), project.latest

    project.guard("resume", "first")
    assert started_from(project) == [0, 0, 1]
    assert contents(first / "set-aside") == {"ckpt.pt": theirs}
    assert [(c["step"], c["present"]) for c in project.manifest()["checkpoints"]] == [
        (1, False),
        (2, True),
    ]
    project.guard("store", "checkout", second_run.name, "--to", "theirs.pt")
    assert (project.path / "theirs.pt").read_bytes() == theirs


@pytest.mark.slow
def test_a_flipped_bit_falls_back_to_an_older_one_and_only_one_guard_resumes(project):
    command = trainer(project, "crash-3")
    project.guard("exec", "--keep", "none", *RESUME_ARGS, command, expect=3)
    damaged = bytearray(torch_bytes(step=2, optimizer=True, seed=2))
    damaged[1000] ^= 1
    (project.path / "out/step-2.pt").write_bytes(damaged)
    project.write("hold-2")
    pipes = {"stderr": subprocess.PIPE, "text": True}
    both = [project.start("resume", **pipes), project.start("resume", **pipes)]
    project.wait_file("holding")
    wait_for(lambda: any(guard.poll() is not None for guard in both))
    (project.path / "hold-2").unlink()
    said = "".join(guard.communicate()[1] for guard in both)
    assert started_from(project) == [0, 1]
    assert "step-2.pt (step 2) was newer, but is gone or has changed" in said
    assert contents(project.latest / "set-aside") == {"step-2.pt": damaged}
    assert outcome(project) == ("completed", None)


@pytest.mark.slow
def test_it_runs_as_recorded_with_secrets_supplied_and_warns_of_what_changed(project):
    config = f"lr: 0.1\nwandb_api_key: {'f0' * 20}\n"
    project.write("config.yaml", config)
    project.write("data/rows.txt", "1")
    project.write("packages/tiny-1.0.dist-info/METADATA", "Name: tiny\nVersion: 1.0\n")
    command = trainer(project, "crash-2"), "--config", "config.yaml", "--hub-token", TOKEN
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-C", project.path]
    for arguments in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *arguments], check=True)
    variables = {"CUDA_VISIBLE_DEVICES": "1", "PYTHONPATH": str(project.path / "packages")}
    options = "--input", "data", *RESUME_ARGS
    project.guard("exec", *options, *command, expect=3, env=project.env | variables)

    project.write("config.yaml", config.replace("0.1", "0.5").replace("f0", "e1"))
    project.write("data/rows.txt", "2")
    project.write("packages/tiny-1.0.dist-info/METADATA", "Name: tiny\nVersion: 2.0\n")
    with (project.path / "train.py").open("a") as file:
        file.write("# edited\n")
    assert "--secret hub-token=VALUE" in project.guard("resume", expect=125).stderr

    elsewhere = {"cwd": project.path / "data", "env": project.env | {"VIRTUAL_ENV": "/nowhere"}}
    done = project.guard("resume", "--secret", f"hub-token={TOKEN}", **elsewhere)
    start = starts(project)[1]
    assert TOKEN in start["argv"]
    assert start["config"] == config.replace("f0", "e1")
    assert start["env"]["CUDA_VISIBLE_DEVICES"] == "1"
    assert project.manifest()["attempts"][1]["command"][0] == f"{sys.prefix}/bin/python"
    for words in ("began: train.py.", "saved copy is used", "tiny 1.0 → 2.0", "the data "):
        assert words in done.stderr
    recorded = b"".join(contents(project.latest).values())
    assert TOKEN.encode() not in recorded
    assert b"e1" * 20 not in recorded


@pytest.mark.slow
def test_weights_alone_are_resumed_from_only_when_asked_and_by_a_script_using_the_api(project):
    body = """
        import guard
        from support.checkpoint_files import write_torch
        if not guard.checkpoint():
            write_torch("weights.pt", step=5)
            sys.exit(3)
        note("given", guard.checkpoint())
    """
    project.guard("exec", script(project, body), expect=3)
    refusal = project.guard("resume", expect=125).stderr
    assert "weights.pt (step 5) has no optimizer state" in refusal
    assert f"guard resume {project.latest.name}@last" in refusal
    project.guard("resume", "@last")
    assert (project.path / "given").read_text() == str(project.path / "weights.pt")


@pytest.mark.parametrize(
    ("name", "said"), [("ckpt-5.pkl", "--pattern 'ckpt-*.pkl'"), ("ckpt.pt", "@last")]
)
def test_a_save_that_guard_does_not_know_as_one_is_not_started_over(project, name, said):
    body = f"""
        import pickle
        Path({name!r}).write_bytes(pickle.dumps({{"weights": [0.5]}}))
        sys.exit(3)
    """
    command = "exec", "--restart", 1, *RESUME_ARGS, script(project, body)
    assert said in project.guard(*command, expect=3).stderr
    assert len(project.manifest()["attempts"]) == 1
