import json
import os
import signal
import subprocess
import sys

import pytest

from guard.core.units import GIB

from support.nvml import Cards
from support.records import add_checkpoint, make_run
from support.suggestions import suggested
from support.waiting import wait_for

BATCH = ("--batch-size", "{batch_size}")
HEADER = """
import os, signal, sys, time
from pathlib import Path
size = int(sys.argv[2])
def note(text):
    with open("notes", "a") as file:
        print(text, file=file)
"""


def script(project, body):
    project.write("train.py", HEADER + body)


def notes(project):
    path = project.path / "notes"
    return path.read_text().split() if path.exists() else []


def calibrate(project, *options, arguments=(), **expectations):
    return project.guard("calibrate", *options, "train.py", *BATCH, *arguments, **expectations)


@pytest.mark.slow
def test_the_largest_batch_is_found_and_no_run_is_left(project):
    earlier = make_run(project)
    os.symlink(earlier.id, project.runs_dir / "latest")
    project.write("guard.toml", 'on = ["all=touch hooked"]')
    script(
        project, "if size > 10: raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')"
    )
    found = json.loads(
        calibrate(project, "--json", "--effective-batch", "12", "--repeats=1").stdout
    )
    trials = [(trial["batch_size"], trial["fits"]) for trial in found["trials"]]
    assert trials == [(8, True), (12, False), (10, True), (11, False)]
    assert found["trials"][1]["reason"]["kind"] == "cuda_oom"
    answer = ("largest_batch_size", "batch_size", "gradient_accumulation_steps")
    assert [found[name] for name in answer] == [10, 6, 2]
    assert sorted(os.listdir(project.runs_dir)) == [earlier.id, "latest"]
    assert project.latest == earlier.path and not (project.path / "hooked").exists()


@pytest.mark.slow
def test_a_trial_is_timed_from_its_first_metric_and_gets_no_chance_to_save(project):
    script(
        project,
        """
signal.signal(signal.SIGTERM, lambda *_: note("saved"))
time.sleep(1.5 * (size == 1))
note("began")
held = b"x" * (size << 20)
print("step 1 loss 0.5")
signal.pause()
""",
    )
    done = calibrate(
        project, "--candidates=1,99", "--max-ram=80M", "--trial-time=0.1", "--repeats=1"
    )
    assert done.stdout == "Largest batch: 1\n"
    assert "99 is too large: the run holds" in done.stderr and "loss" not in done.stderr
    assert notes(project) == ["began", "began"]
    assert not project.runs_dir.exists() and not project.processes()


def test_another_failure_is_shown_as_the_error_that_it_is(project):
    script(project, "raise KeyError('labels')")
    done = calibrate(project, arguments=["--candidates", "4"], expect=1)
    assert "Traceback" in done.stderr and "batch size 8 failed" in done.stderr
    assert "KeyError: 'labels'" in done.stderr and "put it before the script" in done.stderr
    assert "too large" not in done.stderr and not done.stdout


def test_a_script_that_never_trains_is_not_said_to_fit(project):
    script(project, "signal.pause()")
    assert "not seen to train" in calibrate(project, "--start-timeout=0.1", expect=1).stderr


def test_a_trial_that_hangs_after_running_out_of_memory_is_too_large(project):
    script(
        project,
        """
import traceback
try:
    raise RuntimeError("CUDA out of memory")
except RuntimeError:
    traceback.print_exc()
with open(os.environ["GUARD_METRICS_FILE"], "a") as file:
    print('{"loss": 1}', file=file)
signal.pause()
""",
    )
    done = calibrate(project, "--candidates=4", "--trial-time=0.1", "--start-timeout=5", expect=1)
    assert "even a batch of 4 is too large" in done.stderr


def test_a_command_without_the_placeholder_is_refused(project):
    done = project.guard("calibrate", "train.py", "size=${batch_size}", expect=2)
    assert "--batch-size {batch_size}" in done.stderr


@pytest.mark.slow
def test_the_command_that_is_suggested_for_that_runs(project):
    script(project, "if size > 1: raise RuntimeError('CUDA out of memory')")
    refusal = project.guard("calibrate", sys.executable, "train.py", expect=2).stderr
    verb, *command = suggested(refusal, "Write it like")
    assert json.loads(project.guard(verb, "--json", *command).stdout)["largest_batch_size"] == 1


def test_the_next_trial_waits_until_the_card_has_drained(project, tmp_path):
    cards = Cards(project, tmp_path)
    script(project, "note(os.getpid())\nwhile size == 2: time.sleep(0.05)")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    guard = project.start("calibrate", "--candidates=1,2", "train.py", *BATCH, **pipes)
    pid = int(wait_for(lambda: notes(project)[1:])[0])
    cards.set(0, processes={pid: 22 * GIB})
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
    wait_for(lambda: not list(project.runs_dir.glob(".calibration-*/*__*")))
    assert len(notes(project)) == 2
    cards.set(0, processes={})
    out, err = guard.communicate(timeout=100)
    assert out == "Largest batch: 1\n" and "22 GiB of VRAM on GPU 0 (limit 21.6 GiB)" in err
    assert len(notes(project)) == 3


@pytest.mark.slow
def test_a_silent_script_is_judged_by_the_whole_card_where_its_share_is_unknown(project, tmp_path):
    cards = Cards(project, tmp_path)
    cards.set(0, processes=None, used=GIB, utilization=95)
    script(project, "note(os.getpid())\nsignal.pause()")
    options = "--candidates=1,2", "--repeats=1", "--trial-time=0.1"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    guard = project.start("calibrate", *options, "train.py", *BATCH, **pipes)
    pid = int(wait_for(lambda: notes(project)[1:])[0])
    cards.set(0, used=23 * GIB, utilization=0)
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
    cards.set(0, used=GIB)
    out, err = guard.communicate(timeout=100)
    assert out == "Largest batch: 1\n" and "GPU 0 holds 23 GiB in all" in err


SAVES_AND_PRUNES = """
import shutil
note(Path("out/ckpt.pt").read_text() + "," + "+".join(sorted(os.listdir("out"))))
Path("out/ckpt.pt").write_text("trial")
Path("out/step-9.pt").write_text("trial")
shutil.rmtree("out/checkpoint-5")
Path(ELSEWHERE).write_text("trial")
"""


def test_checkpoints_that_no_run_made_are_as_they_were_for_each_trial_and_after(project, tmp_path):
    names = [
        "out/ckpt.pt",
        "out/checkpoint-5/model.bin",
        "out/checkpoint-5/a.json",
        "../far/b.pt",
        "c.pt",
    ]
    files = [project.write(name, name) for name in names]
    script(project, f'save_to = ELSEWHERE = "{tmp_path}/far/b.pt"' + SAVES_AND_PRUNES)
    plan = calibrate(project, "--dry-run").stdout
    assert "4 existing checkpoints" in plan and not project.runs_dir.exists() and not notes(project)

    done = calibrate(project, "--candidates=4")
    assert [file.read_text() for file in files] == names
    assert notes(project) == ["out/ckpt.pt,checkpoint-5+ckpt.pt"] * 2
    assert sorted(os.listdir(project.path / "out")) == ["checkpoint-5", "ckpt.pt"]
    assert "set-aside" in done.stderr and "the current folder, out" in done.stderr


def test_an_old_checkpoint_that_a_trial_links_to_is_not_taken_for_its_own(project):
    file = project.write("../zoo/base.pt", "mine")
    script(project, f"os.symlink({str(file.parent)!r}, 'zoo')")
    calibrate(project, "--candidates=4", "--repeats=1")
    assert file.read_text() == "mine"


def test_a_redirected_trial_saves_into_a_folder_that_is_deleted(project):
    file = project.write("out/ckpt.pt", "mine")
    script(project, "Path(sys.argv[4], 'ckpt.pt').write_text('trial')")
    options = "--candidates=4", "--repeats=1", "--output-args=--out {output_dir}"
    calibrate(project, *options, arguments=["--out", "out"])
    assert file.read_text() == "mine" and not project.runs_dir.exists()


def test_ctrl_c_ends_the_calibration_and_puts_checkpoints_back(project):
    file = project.write("ckpt.pt", "mine")
    script(
        project, 'signal.signal(2, signal.SIG_IGN)\nopen("ckpt.pt", "w")\nnote(1)\ntime.sleep(99)'
    )
    guard = project.start("calibrate", "train.py", *BATCH)
    project.wait_file("notes")
    guard.send_signal(signal.SIGINT)
    assert guard.wait(100) == -signal.SIGINT
    assert file.read_text() == "mine" and notes(project) == ["1"]


@pytest.mark.slow
def test_after_a_killed_calibration_the_next_says_how_to_get_the_checkpoints_back(project):
    file = project.write("ckpt.pt", "mine")
    script(project, 'open("ckpt.pt", "w")\nnote(1)\ntime.sleep(99)')
    guard = project.start("calibrate", "train.py", *BATCH)
    project.wait_file("notes")
    guard.kill()
    wait_for(lambda: not project.processes())
    command = calibrate(project, expect=1).stderr.rpartition("run: guard ")[2]
    project.guard(*command.split())
    assert file.read_text() == "mine"


def test_beside_a_live_run_trials_must_be_redirected_or_allowed(project):
    add_checkpoint(make_run(project, state="running"), project.path / "out/ckpt.pt")
    script(project, "out = sys.argv[sys.argv.index('--out') + 1]")
    assert "--in-place" in calibrate(project, expect=1).stderr
    plan = calibrate(project, "--dry-run", "--output-args=--out {output_dir}").stdout
    assert "NEW_RUN/output" in plan and "stored" not in plan
    assert "over the" in calibrate(project, "--dry-run", "--in-place").stdout


def test_checkpoints_that_cannot_be_stored_refuse_the_calibration(project):
    project.write("ckpt.pt", "mine")
    script(project, "note(1)")
    assert "cannot store" in calibrate(project, "--min-disk=99999T", expect=1).stderr
    assert not notes(project) and not project.runs_dir.exists()


def test_a_run_that_starts_meanwhile_keeps_what_it_saves(project):
    script(project, "note(size)\nwhile not os.path.exists('go'): time.sleep(0.02)")
    options = "calibrate", "--candidates=1,2", "train.py", *BATCH
    guard = project.start(*options, stderr=subprocess.PIPE, text=True)
    project.wait_file("notes")
    run = make_run(project)
    add_checkpoint(run, project.path / "out/ckpt.pt")
    project.write("go")
    assert run.id in guard.communicate(timeout=100)[1]
    assert (project.path / "out/ckpt.pt").exists() and notes(project) == ["1"]
