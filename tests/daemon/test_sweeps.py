"""Submitting, stopping and resuming a sweep as one."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from guard.runs.run import RunFolder

from support.project import ROOT
from support.records import add_checkpoint
from support.suggestions import suggested
from support.waiting import wait_for

# It notes its arguments, and lasts until there is a file called `end`.
TRAIN = """
import json, os, sys, time
print(json.dumps(sys.argv[1:]), file=open(os.environ["GUARD_OUTPUT_DIR"] + "/arguments", "a"))
while not os.path.exists("end"):
    time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def script(project):
    project.write("train.py", TRAIN)


def submit(project, *arguments, **options):
    return project.guard("submit", "--sweep", "s", *arguments, **options)


def manifests(project, ids):
    return [project.manifest(project.runs_dir / run_id) for run_id in ids]


def arguments(project, run_id):
    file = project.runs_dir / run_id / "output/arguments"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def test_each_combination_is_a_run_with_its_parameters(project, harness):
    grid = "--grid", "lr=1e-3,3e-4", "--grid", 'tag="a, b"', "train.py", "optim.lr={lr}"
    assert submit(project, "--dry-run", *grid).stdout.splitlines() == [
        "train.py optim.lr=1e-3 --tag 'a, b'",
        "train.py optim.lr=3e-4 --tag 'a, b'",
    ]
    assert not project.runs_dir.exists()
    ids = submit(project, *grid).stdout.split()
    assert "lr=3e-4 tag=a, b" in project.guard("queue").stdout
    project.write("end")
    harness.start_daemon()
    harness.wait_empty()
    first, second = manifests(project, ids)
    assert (first["state"], first["sweep"]) == ("completed", "s")
    assert (second["params"], second["name"]) == (
        {"lr": "3e-4", "tag": "a, b"},
        "s,lr=3e-4,tag=a, b",
    )
    assert arguments(project, ids[0]) == [["optim.lr=1e-3", "--tag", "a, b"]]
    assert [path.name for path in project.runs_dir.glob(".pins/[!.]*")] == [first["pin"]]
    wait_for(lambda: not list(harness.state.glob("sweeps/*")))


def test_a_sweep_that_is_submitted_again_gains_only_new_runs_on_the_same_code(project):
    ids = submit(project, "--grid", "seed=0,1", "train.py").stdout.split()
    project.write("train.py", TRAIN + "# edited")
    again = submit(project, "--grid", "seed=0,1,2", "train.py")
    assert again.stdout.split()[:2] == ids and "To finish those" in again.stderr
    assert "keeps the code that it began with, though this has changed: train.py" in again.stderr
    found = manifests(project, again.stdout.split())
    assert (len(found), len({manifest["pin"] for manifest in found})) == (3, 1)


@pytest.mark.slow
def test_a_run_is_known_again_in_any_order_or_spelling_and_no_other_is_taken_for_it(project):
    [run_id] = submit(project, "--grid=lr=0.3", "--grid=seed=0", "train.py").stdout.split()
    assert submit(project, "--grid=seed=0", "--grid=lr=3e-1", "train.py").stdout.split() == [run_id]
    config = "--config", project.write("a.yaml")
    other = submit(project, *config, "--grid=lr=0.3", "--grid=seed=0", "train.py").stdout
    assert other.strip() != run_id
    assert submit(project, *config, "--grid=lr=0.3", "--grid=seed=0", "train.py").stdout == other
    first, second = (submit(project, f"--grid=token={v}", "train.py") for v in ("cls", "mean"))
    assert first.stdout != second.stdout and "token is taken for a secret" in second.stderr


def test_a_run_is_known_again_however_its_paths_are_typed(project):
    config = project.write("c.yaml")
    first = submit(project, "--config", "c.yaml", "train.py", "--base=c.yaml").stdout
    assert submit(project, "--config", "./c.yaml", "./train.py", "--base=./c.yaml").stdout == first
    assert submit(project, "--config", config, "train.py", f"--base={config}").stdout == first


@pytest.mark.slow
def test_a_run_is_known_again_after_a_resume_gave_it_other_arguments(project, harness):
    first = submit(project, "--grid=seed=0", "train.py").stdout
    for size in (16, 8):
        project.guard("stop", "--sweep", "s")
        project.guard("resume", "--sweep", "s", "--", "--batch-size", size)
    assert submit(project, "--grid=seed=0", "train.py").stdout == first
    project.write("end")
    harness.start_daemon()
    harness.wait_empty()
    again = submit(project, "--grid=seed=0", "train.py")
    assert again.stdout == first and "of these already.\n" in again.stderr


def test_a_key_that_only_names_the_output_gets_a_warning(project):
    words = "--dry-run", "--grid=lr=1,2", "train.py", "--out", "out/{lr}"
    assert "add --lr {lr}" in submit(project, *words).stderr
    assert submit(project, *words, "--rate={lr}").stderr == ""


def test_a_sweep_is_resumed_whole_while_a_stopped_job_still_runs_its_hook(project, harness):
    [run_id] = submit(project, "--on", "ended=sleep 2", "train.py").stdout.split()
    harness.start_daemon()
    wait_for(lambda: arguments(project, run_id))
    project.guard("stop", "--sweep", "s")
    assert "s: 1 queued again." in project.guard("resume", "--sweep", "s").stderr


def test_a_sweep_whose_pinned_code_is_gone_says_so_once_and_pins_it_again(project):
    submit(project, "--grid", "k=1", "train.py")
    shutil.rmtree(project.runs_dir / ".pins")
    second, third = (submit(project, "--grid", f"k={k}", "train.py") for k in (2, 3))
    assert "is gone, so its new runs get the code as it is now" in second.stderr
    assert "is gone" not in third.stderr
    found = manifests(project, [second.stdout.strip(), third.stdout.strip()])
    assert found[0]["pin"] == found[1]["pin"]


def test_runs_that_are_submitted_one_by_one_are_kept_apart_too(project):
    submit(project, "--grid", "k=1", "train.py", "--out", "results")
    said = submit(project, "--grid", "k=2", "train.py", "--out", "results", expect=2).stderr
    assert "several runs would save to results" in said


@pytest.mark.slow
def test_a_hangup_in_mid_submission_queues_nothing(project, harness):
    grid = "--grid=k=" + ",".join(map(str, range(5000)))
    guard = project.start("submit", "--sweep", "s", grid, "train.py")
    wait_for(lambda: list(harness.state.glob("queue/*.job")))
    guard.send_signal(signal.SIGHUP)
    assert guard.wait() == 129
    assert (harness.order(), list(project.runs_dir.glob("2*"))) == ([], [])


@pytest.mark.slow
def test_a_sweep_is_stopped_and_resumed_as_one(project, harness):
    ids = submit(project, "--grid", "seed=0,1,2", "train.py").stdout.split()
    harness.submit("other")
    harness.start_daemon("--cpu-jobs", "1")
    wait_for(lambda: arguments(project, ids[0]))
    assert "1 stopped, 2 cancelled" in project.guard("stop", "--sweep", "s").stderr
    assert {manifest["state"] for manifest in manifests(project, ids)} == {"interrupted"}
    harness.wait_start("other")
    resume = "resume", "--sweep", "s"
    assert "3 queued again" in project.guard(*resume, "--timeout", "1h", "--", "--amp").stderr
    assert "0 queued again, 3 queued" in project.guard(*resume).stderr
    harness.end("other")
    project.write("end")
    harness.wait_empty()
    assert [arguments(project, run_id) for run_id in ids[:2]] == [
        [["--seed", "0"], ["--seed", "0", "--amp"]],
        [["--seed", "1", "--amp"]],
    ]
    assert {manifest["limits"]["timeout_s"] for manifest in manifests(project, ids)} == {3600}
    assert "0 queued again, 3 completed" in project.guard(*resume).stderr


@pytest.mark.slow
def test_a_run_that_saved_only_weights_is_told_how_to_start_afresh(project, harness):
    project.write("train.py", "raise SystemExit(3)")
    run = RunFolder(project.runs_dir / submit(project, "train.py").stdout.strip())
    harness.start_daemon()
    harness.wait_empty()
    add_checkpoint(run, run.output_dir / "model.pt", step=1, role="weights")
    said = project.guard("resume", "--sweep", "s", expect=1).stderr
    assert said.splitlines()[0].count(f"{run.id} ") == 1
    project.guard(*suggested(said, "again after:"))
    assert "already" not in submit(project, "train.py").stderr


def test_cancelling_a_sweep_leaves_other_jobs(project, harness):
    submit(project, "--grid", "seed=0,1", "train.py")
    harness.submit("other")
    assert "cancelled 2 jobs" in project.guard("queue", "cancel", "--sweep", "s").stderr
    assert harness.order() == ["other"]
    assert "it has s" in project.guard("stop", "--sweep", "t", expect=1).stderr


def test_a_secret_in_the_grid_is_in_no_record(project, harness):
    secret = "hf_" + "a1B2" * 9
    said = submit(
        project, "--grid", f"api_key={secret}", "--grid", "k=1,2", "train.py", "{api_key}"
    )
    records = [*project.runs_dir.glob("*/*.json"), *harness.state.glob("*/*.job")]
    texts = [said.stdout, said.stderr, *(path.read_text() for path in records)]
    assert len(records) > 2 and secret.lower()[3:] not in "".join(texts).lower()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--sweep s --grid =1 train.py", "KEY=VALUE"),
        ("--grid k=1 train.py", "need --sweep"),
        ("--sweep s --grid k=1,2 train.py --out results", "several runs would save to results"),
        ("--sweep s --grid k=1,2 --config {k}.yaml train.py", "2.yaml: no such file"),
        ("--sweep s --grid k=1,2 hydra_app.py", "add k={k}"),
        ("--sweep s env PYTHONPATH=. python train.py", "replaces PYTHONPATH"),
    ],
)
def test_bad_input_gets_one_line_and_queues_nothing(project, harness, words, cause):
    project.write("1.yaml")
    project.write("hydra_app.py", "@hydra.main()\ndef main(config): ...")
    [line] = project.guard("submit", *words.split(), expect=2).stderr.splitlines()
    assert cause in line
    assert (harness.order(), project.runs_dir.exists()) == ([], False)


@pytest.mark.slow
def test_the_manuals_optuna_example_finds_the_best_of_its_trials(project, harness):
    example = ROOT / "examples/optuna_search.py"
    in_manual = (ROOT / "docs/sweeps.md").read_text().split("```python\n")[1].split("```")[0]
    assert in_manual in example.read_text()
    project.write("train.py", "import sys\nprint('step=1 val_loss=' + sys.argv[-1])")
    harness.start_daemon("--cpu-jobs", "2")
    command = [sys.executable, example, "4", "train.py", "--out", "{output_dir}"]
    best = subprocess.check_output(command, cwd=project.path, env=project.env, text=True)
    found = manifests(project, [run["run_id"] for run in project.json("ls")])
    lowest = min((manifest["params"]["lr"] for manifest in found), key=float)
    assert best == f"best: lr={lowest} val_loss={float(lowest)}\n"
    assert len({manifest["pin"] for manifest in found}) == 1
