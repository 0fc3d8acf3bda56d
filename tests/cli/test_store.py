import os
import shutil

import pytest

from guard.metrics.history import Point, rewrite
from guard.store import Store

from support.checkpoint_files import pack_safetensors
from support.stores import flip_bit, make_run, model_bytes, record, save, sha256, trained
from support.suggestions import suggested


@pytest.mark.slow
def test_a_version_is_added_committed_listed_and_brought_back(project):
    path = save(project.path / "out/ckpt.safetensors", model_bytes(5))
    short = sha256(model_bytes(5))[:12]
    assert project.guard("store", "add", "out").stdout.startswith(f"{short}  out/ckpt.safetensors")
    assert project.guard("store", "status").stdout == "added    out/ckpt.safetensors\n"
    commit = project.json("store", "commit", "-m", "warm \x1b[31m", "--metric", "val/loss = 2.5")
    assert (commit["step"], commit["metrics"]) == (5, {"val/loss": 2.5})
    assert "step 5  val/loss=2.5  warm \\x1b[31m\n" in project.guard("store", "log", "out").stdout

    path.unlink()
    assert project.guard("store", "checkout", "--step", 5).stdout.startswith("restored out/ckpt")
    project.guard("store", "checkout", short, "--to", "new/")
    assert (
        path.read_bytes() == (project.path / "new/ckpt.safetensors").read_bytes() == model_bytes(5)
    )
    stages = [line.split()[0] for line in project.guard("store", "size").stdout.splitlines()]
    assert stages == ["original", "deduplicated", "sparsified", "compressed"]
    assert project.guard("store", "gc").stdout == "deleted 0 versions; freed 0 B\n"

    flip_bit(next(project.runs_dir.glob(".store/blocks/*/*")), -1)
    found = project.guard("store", "fsck", expect=1).stdout
    assert f"affects out/ckpt.safetensors in commit {commit['id'][:12]}" in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damaged", "typed"),
    [
        ("blocks/*/*", ["verify"]),
        ("blocks/*/*", ["store", "checkout", "--step", "10"]),
        ("versions/*", ["store", "gc"]),
    ],
)
def test_the_check_that_is_suggested_for_damage_finds_it(project, damaged, typed):
    runs_dir = project.path / "my runs"
    run, path = make_run(runs_dir), project.path / "step-10"
    save(path / "m.safetensors", model_bytes(1))
    save(path / "ema.safetensors", model_bytes(2))
    Store(runs_dir).store_checkpoint(run, record(run, path, 1), "kept")
    shutil.rmtree(path)
    flip_bit(next(runs_dir.glob(f".store/{damaged}")), -1)
    said = project.guard(*typed, "--runs-dir", runs_dir, expect=1)
    line = next(line for line in (said.stdout + said.stderr).splitlines() if "fsck" in line)
    hint = line.removesuffix(")")  # verify's is in brackets
    assert ".safetensors" in project.guard(*suggested(hint, "see"), expect=1).stdout


def test_add_says_what_is_lossy_and_what_is_torn(project):
    save(project.path / "m.safetensors", model_bytes(0))
    save(project.path / os.fsdecode(b"cut\xff.safetensors"), model_bytes(0)[:999])
    done = project.guard("store", "add", ".", "--sparsify", 0.5, "--only", "head")
    assert "m.safetensors  156 KiB, lossy" in done.stdout
    assert [line.split()[-2:] for line in done.stdout.splitlines() if "error" in line] == [
        ["spectrum", "head"]
    ]
    assert "cut\\xff.safetensors is stored as it is, but it is torn" in done.stderr
    assert "without --sparsify first" in done.stderr


def test_add_does_not_ask_for_an_exact_version_that_it_has_used(project):
    for step, options in enumerate([(), ("--sparsify", 0.1)]):
        values = {"weight": trained(step), "exp_avg": trained(0) * (-1) ** step * 2}
        tensors = {name: ("F32", [len(v)], v.tobytes()) for name, v in values.items()}
        save(project.path / "m.safetensors", pack_safetensors(tensors))
        said = project.guard("store", "add", "m.safetensors", *options).stderr
    assert "--only" in said and "--sparsify" not in said


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["add", "nothing.pt"], 1, "nothing.pt does not exist"),
        (["add", ".", "--max", "--no-compress"], 2, "--max cannot go with"),
        (["commit", "-m", "x"], 1, "nothing new to commit"),
        (["commit", "-m", "x", "--metric", "loss"], 2, "--metric loss=2.31"),
        (["checkout"], 2, "name a commit"),
        (["checkout", "a@best", "--step", "1", "--to", "guard-runs/"], 2, "leave out --step"),
        (["checkout", "abcdef"], 1, "no commit, stored file or run 'abcdef'"),
    ],
)
def test_a_mistake_gets_one_line_and_makes_no_store(project, arguments, exit_code, message):
    done = project.guard("store", *arguments, expect=exit_code)
    assert message in done.stderr and done.stderr.count("\n") == 1
    assert not project.runs_dir.exists()


def test_add_keeps_to_the_projects_min_disk(project):
    project.write("guard.toml", 'min-disk = "100%"')
    save(project.path / "m.pt", model_bytes(0))
    assert "no room" in project.guard("store", "add", "m.pt", expect=1).stderr
    project.guard("store", "add", "m.pt", "--min-disk", "none")


def test_the_best_of_a_run_is_checked_out_from_the_store_or_the_disk(project):
    run = make_run(project.runs_dir)
    saves = [record(run, save(project.path / f"{n}.pt", model_bytes(n)), n) for n in (1, 2, 3)]
    losses = {10: 3.0, 20: 1.0, 30: 2.0}
    rewrite(
        run,
        (Point(step=s, values={"loss": v}, time_s=0, source="logged") for s, v in losses.items()),
    )
    project.guard("store", "checkout", "train@best", "--to", "best.pt")
    Store(project.runs_dir).store_checkpoint(run, saves[1], "kept")
    (project.path / "2.pt").unlink()
    project.guard("store", "checkout", "@best")
    assert {(project.path / name).read_bytes() for name in ("best.pt", "2.pt")} == {model_bytes(2)}
