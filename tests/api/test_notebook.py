import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import guard

from support.waiting import wait_for


@pytest.mark.slow
def test_a_notebooks_run_is_listed_shown_and_verified_like_any_other(inside):
    data = inside.write("data.txt", "rows")
    config = argparse.Namespace(seed=3, out=Path("a"), optim={"lr": 0.1}, api_key="hunter2hunter2")
    run = guard.RunManifest("probe", inputs=data).begin(config)
    run.record_metrics({"loss": 0.5}, step=1)
    guard.log(step=2, loss=0.25)
    wait_for(lambda: inside.status()["metrics"] == {"step": 2, "loss": 0.25})
    plot = inside.write("plot.svg", "<svg/>")
    assert run.record_artifact_hash(plot) == hashlib.sha256(b"<svg/>").hexdigest()
    guard.save(b"saved", "a.bin")
    inside.write("out/b.bin", "found")
    assert inside.json("status")["state"] == "running"
    assert run.finalize("out") == inside.latest

    manifest = inside.manifest()
    assert (manifest["state"], manifest["seed"]) == ("completed", 3)
    assert manifest["config"]["optim"] == {"lr": 0.1}
    assert manifest["env"]["python"] == sys.executable
    assert manifest["inputs"][0]["sha256"] == hashlib.sha256(b"rows").hexdigest()
    paths = [str(plot), "output/a.bin", str(inside.path / "out/b.bin")]
    assert list(manifest["artifact_hashes"]) == paths
    assert not any(b"hunter2" in p.read_bytes() for p in run.path.rglob("*") if p.is_file())
    assert "loss=0.25" in inside.guard("ls").stdout
    assert "plot.svg" in inside.guard("show", "probe").stdout
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=run.path, check=True)
    inside.guard("verify", "out")
    plot.write_text("changed")
    inside.guard("verify", "probe", expect=1)


@pytest.mark.parametrize(
    ("error", "state"), [(ValueError("bad batch"), "failed"), (KeyboardInterrupt(), "interrupted")]
)
def test_an_exception_ends_the_run_and_is_not_swallowed(inside, error, state):
    with pytest.raises(type(error)), guard.RunManifest() as run:
        run.begin({"lr": 1})
        raise error
    manifest = inside.manifest()
    assert (manifest["state"], manifest["config"]["lr"]) == (state, 1)
    assert str(error) in manifest["reason"]["message"]
    with pytest.raises(guard.GuardError, match="finalized"):
        run.record_metrics(loss=1)


def test_each_version_of_an_overwritten_file_is_recorded_once(inside, capsys):
    theirs = inside.write("out/manifest.json", "{}")
    with guard.RunManifest() as run:
        for step, text in enumerate(["one", "three"]):
            run.record_artifact_hash(inside.write("out/model.bin", text), step=step)
        with pytest.raises(guard.GuardError, match="not a file"):
            run.record_artifact_hash("missing.pt")
        run.finalize("out")
    versions = [(c["step"], c["present"]) for c in inside.manifest()["checkpoints"]]
    assert versions == [(0, False), (1, True)]
    assert (theirs.read_text(), "is kept" in capsys.readouterr().err) == ("{}", True)


def test_a_dead_kernels_run_is_lost_and_takes_no_file_that_it_never_recorded(project):
    cells = """
import guard, os, pathlib
run = guard.RunManifest().begin()
run.record_metrics(step=1, loss=0.5)
guard.save(b"mine", "mine.txt")
pathlib.Path("other.bin").write_bytes(b"another cell's")
os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", cells], cwd=project.path, env=project.env)
    (listed,) = project.json("ls")
    assert (listed["name"], listed["state"]) == ("notebook", "lost")
    assert listed["metrics"] == {"step": 1, "loss": 0.5}
    assert list(project.manifest()["artifact_hashes"]) == ["output/mine.txt"]


def test_under_guard_it_joins_the_supervised_run(project):
    project.write(
        "train.py",
        """
        import guard, json
        with guard.RunManifest("inner") as run:
            run.record_metrics(step=1, loss=0.5)
        print(json.dumps(str(run.path)))
        """,
    )
    assert json.loads(project.guard("exec", "train.py").stdout) == str(project.latest)
    assert len(list(project.runs_dir.glob("*__*"))) == 1
    assert project.record("metrics.json") == {"step": 1, "loss": 0.5}


def test_other_ranks_write_nothing(inside, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with guard.RunManifest().begin({"lr": 1}) as run:
        run.record_metrics(loss=1)
        guard.save(b"", inside.path / "a.bin")
    assert list(inside.path.iterdir()) == []
