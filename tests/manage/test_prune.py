import os
import re

import pytest

from guard.core.errors import GuardError
from guard.core.progress import no_progress
from guard.launch.selection import candidates
from guard.manage.prune import plan_pruning, prune_runs
from guard.manage.ranking import rank_runs
from guard.manage.space import freeable_bytes
from guard.metrics import history
from guard.metrics.history import Point
from guard.runs.records import Parent
from guard.runs.writer import amend_checkpoints
from guard.store import Store

from support.records import add_checkpoint, make_run
from support.screen import spawn
from support.stores import model_bytes, record, save, stored_bytes


@pytest.fixture(autouse=True)
def own_queue(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", project.env["XDG_STATE_HOME"])


def scored(project, name, *losses, state="completed", **fields):
    """A run of the sweep `s` that logged these, and saved output/last.pt."""
    metrics = {"val_loss": losses[-1]} if losses else {}
    run = make_run(project, name, state, sweep="s", metrics=metrics, **fields)
    values = ({"val_loss": loss, "loss": -loss, "wins": loss} for loss in losses)
    history.rewrite(run, (Point(step=1, time_s=0, values=v, source="log") for v in values))
    add_checkpoint(run, run.output_dir / "last.pt", name.encode() * 5000, step=1)
    return run


def pruned(runs, keep_count=1, **options):
    plan = plan_pruning(runs, keep_count, no_progress, **options)
    prune_runs(plan, pytest.fail, no_progress)
    return plan


def with_last(runs):
    return [run.read_manifest().name for run in runs if (run.output_dir / "last.pt").exists()]


def test_prune_keeps_the_best_and_every_record_says_what_went(project):
    runs = [scored(project, "best", 1, 9), worse := scored(project, "worse", 2)]
    runs += scored(project, "failed", 3, state="failed"), scored(project, "silent")
    Store(project.runs_dir).store_checkpoint(worse, worse.read_manifest().checkpoints[0], "safety")
    save(project.path / "copy", (worse.output_dir / "last.pt").read_bytes())
    command = "prune", "--sweep", "s", "--keep-best", "1"
    assert "--yes" in project.guard(*command, expect=1).stderr
    dry = project.guard(*command, "--dry-run")
    assert "lowest val_loss" in dry.stdout and f"{worse.id}/output/last.pt" in dry.stdout
    assert len(with_last(runs)) == 4
    done = project.guard(*command, "--yes")
    assert done.stderr.partition("freed ")[2] == dry.stderr.partition("free ")[2] != ""
    assert with_last(runs) == ["best", "failed", "silent"]
    assert Store(project.runs_dir).size().versions == 0
    assert re.search(r"pruned +output/last.pt", project.guard("show", "worse").stdout)
    assert "1 checkpoint pruned" in project.guard("verify", "worse").stdout
    assert project.json("which", "copy")[0]["pruned"]
    with pytest.raises(GuardError, match="guard prune deleted"):
        candidates(worse, "last")


def test_prune_asks_and_spares_what_changed_while_it_waited(project):
    runs = [scored(project, name, loss) for loss, name in enumerate("abc")]
    for answer, left in (("n", ["a", "b", "c"]), ("y", ["a", "b"])):
        with spawn(project, "prune", "a", "b", "c", "--keep-best", "1") as child:
            child.expect("Delete 2 checkpoints")
            if answer == "y":
                (runs[1].output_dir / "last.pt").write_text("edited")
            child.sendline(answer)
            child.read()
        assert with_last(runs) == left


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, "abc"),
        ({"by_last": True}, "bac"),
        ({"metric": "loss"}, "cab"),
        ({"direction": "highest"}, "cab"),
        ({"metric": "wins", "direction": "lowest"}, "abc"),
    ],
)
def test_the_metric_its_direction_and_which_value_counts_can_be_chosen(project, options, order):
    runs = scored(project, "b", 2, 3), scored(project, "a", 1, 9), scored(project, "c", 4, 20)
    runs += (scored(project, "d", float("nan")),)
    manifests = {run: run.read_manifest() for run in runs}
    assert "".join(manifests[run].name for run in rank_runs(manifests, **options).values) == order
    with pytest.raises(GuardError, match="--lowest or --highest"):
        rank_runs(manifests, "wins")


def test_in_a_tie_the_earlier_run_stays_however_they_were_named(project):
    runs = [scored(project, "a", 1), scored(project, "b", 1)]
    pruned(runs[::-1])
    assert with_last(runs) == ["a"]


def test_a_second_prune_the_other_way_does_not_take_the_only_checkpoint_left(project):
    runs = [scored(project, "a", 1), scored(project, "b", 2)]
    add_checkpoint(runs[1], runs[1].output_dir / "predictions.npz", role="artifact")
    pruned(runs)
    pruned(runs, direction="highest")
    assert with_last(runs) == ["a"]


def test_prune_spares_what_is_changed_guessed_or_needed(project):
    best, run = scored(project, "best", 1), scored(project, "worse", 2)
    facts = {
        "guessed": {"evidence": "guess"},
        "unknown": {"owner": "unknown"},
        "of_release_0.1": {"evidence": None},
        "result": {"role": "artifact"},
    }
    spared = [
        *facts,
        "edited",
        "branched",
        "named",
        "configured",
        "listed",
        "input",
        "shared",
        "deep/a/b",
        "evaluated/next",
        "first_of_two",
        "second_of_two",
        "matched",
    ]
    paths = {name: project.path / f"out/{name}.pt" for name in [*spared, "evaluated", "plain"]}
    saves = {
        name: add_checkpoint(run, path, name.encode(), **{"evidence": "open"} | facts.get(name, {}))
        for name, path in paths.items()
    }
    before = paths["edited"].stat()
    paths["edited"].write_bytes(b"EDITED")
    os.utime(paths["edited"], ns=(before.st_atime_ns, before.st_mtime_ns))
    for kind, name in (("branch", "branched"), ("eval", "evaluated")):
        parent = Parent(run_id=run.id, kind=kind, checkpoint_sha256=saves[name].sha256)
        make_run(project, kind, parent=parent)
    project.write("tune.yaml", "ensemble: [out/listed.pt]")
    command = ["tune.py", "tune.yaml", "--init=out/named.pt", "--from", "out/deep"]
    command += "--ckpt-dir", "out/evaluated", "--glob", "o*/match*.pt"
    command.append("models=[out/first_of_two.pt,out/second_of_two.pt]")
    make_run(project, "sibling", command=["train.py", "--out", "out"])
    uses = {
        "config": {"teacher": {"path": "out/configured.pt"}},
        "options": {"input": ["out/input.pt"]},
    }
    make_run(project, "next", "queued", command=command, **uses)
    add_checkpoint(best, paths["shared"], b"shared")
    pruned([best, run])
    assert [name for name, path in paths.items() if path.exists()] == spared


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("out/a.pt", "python t.py --init out/a.pt; echo done"),
        ("out/a.pt", "(python t.py --init=out/a.pt)&&echo done"),
        ("out/a.pt", "python t.py <out/a.pt|tee log"),
        ("out/a.pt", "python t.py " + "word " * 300 + "out/a.pt"),
        ("out/a.pt", "python t.py models=[" + "x.pt," * 300 + "out/a.pt]"),
        ("out/a.pt", "python t.py --init=$(pwd)/out/a.pt"),
        ("out/a.pt", 'python t.py --init "$PWD"/out/a.pt'),
        ("out/a.pt", 'python t.py --init "$(pwd)"/out/a.pt'),
        ("out/a.pt", 'python t.py --init "${PWD}/out/a.pt"'),
        ("out/a.pt", "python t.py 'out/**/a.pt'"),
        ("out/b/c/a.pt", "python t.py 'out/**/*.pt'"),
        ("out/a.pt", "python t.py --merge out/a.pt:0.5"),
        ("out/b/2.pt", "python t.py out/{a,b}/{1..3}.pt;"),
        ("lr=0.1/m.pt", "python t.py --init lr=0.1/m.pt"),
        ("s,lr=0.1/m.pt", "python t.py --init s,lr=0.1/m.pt;"),
        ("my run (1)/m.pt", "python t.py --init 'my run (1)/m.pt';"),
    ],
    ids=lambda text: text[:40],
)
def test_prune_spares_a_file_however_a_queued_shell_line_names_it(project, path, line):
    runs = [scored(project, "a", 1), scored(project, "b", 2)]
    add_checkpoint(runs[1], project.path / path, evidence="open")
    make_run(project, "next", "queued", command=["sh", "-c", line])
    pruned(runs)
    assert (with_last(runs), (project.path / path).exists()) == (["a"], True)


def test_a_recursive_pattern_is_not_walked_and_spares_only_what_it_matches(project):
    runs = [scored(project, "a", 1), scored(project, "b", 2)]
    (project.path / "loop").mkdir()
    for name in "xy":
        (project.path / "loop" / name).symlink_to(".")
    line = """python t.py 'loop/**/*.jpg' "$DATA"/**/*.pt"""
    make_run(project, "next", "queued", command=["sh", "-c", line])
    pruned(runs)
    assert with_last(runs) == ["a"]


def test_a_cancelled_job_needs_its_files_only_if_its_sweep_can_be_resumed(project):
    runs = [scored(project, name, loss) for loss, name in enumerate("abc")]
    project.write("t.py")
    project.write("t.yaml", f"init: {runs[2].output_dir}/last.pt")
    alone = project.guard("submit", "t.py", "--init", runs[1].output_dir / "last.pt").stdout.strip()
    project.guard("submit", "--sweep", "next", "t.py", "--config", "t.yaml")
    project.guard("queue", "cancel", alone)
    project.guard("queue", "cancel", "--sweep", "next")
    pruned(runs)
    assert with_last(runs) == ["a", "c"]


def test_only_a_folders_recorded_files_go_and_shared_blocks_stay(project):
    runs, store = [scored(project, "a", 1), scored(project, "b", 2)], Store(project.runs_dir)
    for step, run in enumerate(runs):
        for number in (2, 3):
            folder = save(run.output_dir / f"step-{number}/sub/w", model_bytes(step)).parents[1]
            amend_checkpoints(run, [checkpoint := record(run, folder, number)])
        store.store_checkpoint(run, checkpoint, "kept")
        save(folder / "notes.txt", b"mine")
    os.link(runs[1].output_dir / "last.pt", project.path / "linked.pt")
    before = {path: path.stat() for path in project.runs_dir.rglob("*") if path.is_file()}
    plan = plan_pruning(runs, 1, no_progress)
    foreseen = freeable_bytes(plan.paths())
    assert prune_runs(plan, pytest.fail, no_progress) == foreseen
    gone = (found for path, found in before.items() if not path.exists() and found.st_nlink == 1)
    assert foreseen == sum(found.st_blocks * 512 for found in gone)
    assert [path.name for path in runs[1].output_dir.rglob("*")] == ["step-3", "notes.txt"]
    assert stored_bytes(store, store.holds(runs[0])[0].files[0].sha256) == model_bytes(0)
