import hashlib
import json
import pickle

import numpy as np

from guard.metrics import history
from guard.metrics.history import Point
from guard.runs.records import CheckpointFile, Environment, Hardware, Input
from guard.store import Store

from support.checkpoint_files import safetensors_bytes, weights
from support.comparing import run_with
from support.records import add_checkpoint, make_run, update


def comparison(project, *args, expect):
    return project.json("verify", *args, expect=expect)["comparisons"][0]


def test_each_run_is_compared_with_the_first_and_the_report_has_their_hashes(project):
    runs = [run_with(project, name, {1: 1, 2: 2}) for name in "ab"]
    runs.append(run_with(project, "c", {1: 1, 2: 2}, padding=b"x"))
    for _ in range(2):  # its own report is one thing that it will overwrite
        said = project.guard("verify", "a", "b", "c", "--output", "proof.json").stdout
    assert "They are identical in bytes." in said
    assert said.endswith("They are identical in tensors, though the bytes differ.\n")
    report = json.loads((project.path / "proof.json").read_text())
    hashes = [hashlib.sha256(run.manifest_file.read_bytes()).hexdigest() for run in runs]
    assert (report["ok"], [run["manifest_sha256"] for run in report["runs"]]) == (True, hashes)


def test_the_first_step_and_tensor_that_differ_are_named_with_the_inputs(project):
    a = run_with(project, "a", {1: 1, 2: 2, 10: 3}, seed=1, config={"seed": 1, "opt": {"lr": 1}})
    b = run_with(project, "b", {10: 5, 1: 1, 2: 4}, seed=2, config={"seed": 2, "opt": {"lr": 2}})
    for run, losses in ((a, [9, 8, 7]), (b, [9, 6, 5])):
        points = (
            Point(step=n, time_s=0, values={"loss": x}, source="log") for n, x in enumerate(losses)
        )
        history.rewrite(run, points)
    first, second = (np.frombuffer(weights(1024, seed), "f4") for seed in (2, 4))
    gap = f"{abs(first - second).max():.3g}"
    assert project.guard("verify", "a", "b", expect=1).stdout.splitlines()[-3:] == [
        f"They first differ at step 2, tensor model.weight: 256 of 256 elements, by up to {gap}.",
        "The metrics first differ at step 1: loss 8 → 6.",
        "Inputs that differ: config.opt.lr, seed. See --ignore.",
    ]


def test_match_and_ignore_choose_what_must_agree(project):
    for name, number in (("a", 1), ("b", 2)):
        run = run_with(project, name, {1: 1}, config={"out": name, "lr": 1, "tag": name * 2})
        (run.path / "packages.txt").write_text(f"numpy=={number}\nown==1  # editable: /{name}\n")
        update(
            run,
            hardware=Hardware(cpu=name, host=name),
            env=Environment(packages="packages.txt", variables={"OMP_NUM_THREADS": name}),
            inputs=[Input(kind="data", path=f"/{name}/set", sha256=name * 64)],
            metrics={"loss": "NaN", "acc": number, "train_runtime": number},
        )
    found = comparison(project, "a", "b", expect=1)
    counted = [d["field"] for d in found["inputs"] + found["metrics"] if d["counts"]]
    assert counted == ["config.tag", "data.set", "packages.numpy", "hardware.cpu", "metrics.acc"]
    assert found["verdict"] == "identical_bytes"
    ignored = "config.t*, data,packages,hardware"
    project.guard("verify", "a", "b", "--ignore", ignored, "--ignore", "metrics.acc")
    project.guard("verify", "a", "b", "--match", "config.lr,metrics.loss")
    project.guard("verify", "a", "b", "--match", "config.out,metrics.loss", expect=1)


def test_a_request_that_could_prove_nothing_or_lose_a_file_is_refused(project):
    run = run_with(project, "a", {1: 1})
    run_with(project, "b", {1: 1})
    for args, cause in (
        (["b", "--match", "sed"], "no such field"),
        (["b", "--match", "seed"], "none of the runs records it"),
        (["--ignore", "seed"], "at least two"),
        ([run.id], "named twice"),
        (["b", "--output", run.manifest_file], "not an earlier report"),
        (["b", "--output", "no/where.json"], "not a folder"),
    ):
        assert cause in project.guard("verify", "a", *args, expect=2).stderr


def test_runs_pass_only_if_their_ends_can_be_compared(project):
    for name in ("empty", "blank"):
        make_run(project, name, metrics={"step": 5})
    assert "Nothing to compare" in project.guard("verify", "empty", "blank", expect=1).stdout
    for name in ("scored", "again"):
        make_run(project, name, metrics={"loss": 0.5})
    assert comparison(project, "scored", "again", expect=0)["verdict"] == "identical_metrics"
    run_with(project, "whole", {1: 1, 3: 3})
    run_with(project, "short", {1: 1})
    run_with(project, "resumed", {1: 1, 2: 2, 3: 3})
    assert comparison(project, "whole", "short", expect=1)["verdict"] == "undecided"
    assert "step 2" in project.guard("verify", "whole", "resumed").stdout


def test_agreeing_records_do_not_excuse_a_changed_file(project):
    for name in "ab":
        run_with(project, name, {1: 1})
    (project.path / "b/step-1.pt").write_bytes(b"x")
    assert "not all as they were recorded" in project.guard("verify", "a", "b", expect=1).stdout


def test_a_pruned_checkpoint_is_read_from_the_store_or_said_to_be_compared_by_hash(project):
    a = run_with(project, "a", {1: 1, 2: 2, 3: 3})
    run_with(project, "b", {1: 1, 2: 4, 3: 5}, padding=b"x")
    Store(project.runs_dir).store_checkpoint(a, a.read_manifest().checkpoints[1], "kept")
    (project.path / "a/step-1.pt").unlink()
    (project.path / "a/step-2.pt").write_bytes((project.path / "b/step-2.pt").read_bytes())
    said = project.guard("diff", "a", "b", expect=1).stdout
    assert "They first differ at step 2, tensor model.weight" in said
    assert "Compared only by hash, which differs: step 1." in said


def test_a_folder_differs_by_its_weights_and_not_by_its_logs(project):
    def make(name, **changes):
        run, folder = make_run(project, name), project.path / name / "checkpoint-5"
        contents = {"model.safetensors": safetensors_bytes(), "ema.msgpack": b"\x93abc"}
        contents |= {"state.json": json.dumps({"global_step": 5, "dir": name}).encode()}
        contents |= {key.replace("_", "."): data for key, data in changes.items()}
        folder.mkdir(parents=True)
        files = []
        for path, data in contents.items():
            (folder / path).write_bytes(data)
            sha256 = hashlib.sha256(data).hexdigest()
            files.append(CheckpointFile(path=path, size_bytes=len(data), sha256=sha256))
        add_checkpoint(run, project.path / "unused", step=5)
        recorded = run.read_manifest().checkpoints[0]
        recorded.path, recorded.files = str(folder), files
        run.checkpoints_file.unlink()
        update(run, checkpoints=[recorded], artifact_hashes={})

    make("a")
    make("logs", notes_txt=b"hello")
    make("weights", model_safetensors=safetensors_bytes(seed=1))
    make("opaque", ema_msgpack=b"\x93abd")
    found = project.json("verify", "a", "logs", "weights", "opaque", expect=1)["comparisons"]
    assert [c["verdict"] for c in found] == ["identical_tensors", "different", "different"]
    assert found[1]["first_difference"]["tensors"][0]["file"] == "model.safetensors"
    assert found[2]["first_difference"]["hash_only"] == "ema.msgpack: guard cannot read its format"


def test_a_file_of_settings_counts_only_where_there_are_no_weights(project):
    for name, seeds in (("a", {1: 1}), ("b", {1: 1}), ("c", {}), ("d", {})):
        settings = pickle.dumps({"output_dir": name})
        path = project.path / name / "training_args.bin"
        add_checkpoint(run_with(project, name, seeds), path, settings, role="artifact")
    assert "output_dir  a → b (not counted)" in project.guard("verify", "a", "b").stdout
    assert comparison(project, "c", "d", expect=1)["verdict"] == "different"


def test_agreeing_settings_do_not_stand_in_for_weights_that_only_one_run_has(project):
    a, b = (run_with(project, name, {1: 1}) for name in "ab")
    add_checkpoint(a, project.path / "a/final.pt", role="weights")
    for run in (a, b):
        add_checkpoint(run, run.output_dir / "training_args.bin", role="artifact")
    assert comparison(project, "a", "b", expect=1)["verdict"] == "undecided"


def test_runs_do_not_pass_on_what_came_before_an_end_that_was_not_compared(project):
    for name in "ab":
        run = run_with(project, name, {1: 1})
        add_checkpoint(run, project.path / name / "step-2.pt", name.encode(), step=2, state="torn")
    assert comparison(project, "a", "b", expect=1)["verdict"] == "undecided"

    for name, finals in (("c", ["x", "y"]), ("d", ["z"])):
        run = run_with(project, name, {1: 1}, metrics={"memory_acc": len(finals)})
        for final in [*finals, "shared"]:
            add_checkpoint(run, project.path / name / f"{final}.pt", final.encode())
    found = comparison(project, "c", "d", expect=1)
    assert (found["verdict"], found["metrics"][0]["counts"]) == ("undecided", True)


def test_runs_with_the_same_tensors_and_other_inputs_get_two_plain_sentences(project):
    run_with(project, "a", {1: 1}, seed=1)
    run_with(project, "b", {1: 1}, seed=2, padding=b"x")
    assert project.guard("verify", "a", "b", expect=1).stdout.splitlines()[-2] == (
        "They differ in their inputs. Their checkpoints hold identical tensors, in different bytes."
    )
