import os
import shutil

import psutil
import pytest

from guard.core.units import GIB

from support.job_queue import UniqueCards
from support.libcuda import CHECKPOINTED, CUDA_TRAINER, RUNNING, Driver
from support.suggestions import suggested
from support.trainers import IDLE, script, start
from support.waiting import wait_for


def test_a_job_runs_as_from_its_submitters_shell_and_is_recorded_as_any_run(project, harness):
    harness.start_daemon(cwd="/", env=project.env | {"OF_THE_DAEMON": "1"})
    assert harness.status().ram_available_bytes > 0
    assert f"pid {harness.daemon.pid}" in project.guard("daemon", expect=1).stderr
    project.write("lr.yaml", "lr: 3")
    line = "echo $MINE/$OF_THE_DAEMON $(umask) $PWD {run_id}"
    env = project.env | {"MINE": "mine"}
    done = harness.submit("a", "--config", "lr.yaml", command=["sh", "-c", line], env=env, umask=63)
    assert done.stderr == ""

    manifest = harness.wait_state("a", "completed")
    printed = project.guard("logs", harness.ids["a"]).stdout
    assert printed.split() == ["mine/", "0077", str(project.path), harness.ids["a"]]
    assert manifest["config"] == {"lr": 3}
    assert [a["started_at"] for a in manifest["attempts"]] == [manifest["started_at"]]
    wait_for(lambda: not [*harness.queue.folder.iterdir()])
    harness.daemon.terminate()
    assert (harness.daemon.wait(), harness.status()) == (0, None)


@pytest.mark.slow
def test_a_job_waits_for_a_free_cool_card_and_says_what_for(project, harness, tmp_path):
    cards = UniqueCards(project, tmp_path, 2)
    cards.set(0, processes={os.getpid(): GIB})
    cards.set(1, used=8 * GIB)
    harness.start_daemon()
    harness.submit("a")
    harness.submit("b")
    harness.wait_reason("a", f"(pid {os.getpid()}); GPU 1 is used by programs that hold")

    cards.set(1, used=GIB, temperature=80)
    harness.wait_reason("a", "waits for GPU 1 to cool")
    wait_for(lambda: "GPU 1 to cool" in harness.status().waiting.get(harness.ids["a"], ""))
    assert "GPU 1 to cool" in project.guard("queue").stdout
    cards.set(1, temperature=75)
    assert harness.wait_start("a") == "1"
    harness.wait_reason("b", f"GPU 1 is used by {harness.ids['a']}")
    assert "has started" in project.guard("queue", "cancel", "a", expect=1).stderr
    wait_for(project.status)
    # Freeze its supervisor, as if it were hashing a large last checkpoint.
    psutil.Process(harness.queue.entries()[0].start.process.pid).suspend()
    harness.end("a")
    assert harness.wait_start("b") == "1"


def test_the_card_of_a_plain_run_is_not_free_even_before_the_driver_lists_it(
    project, harness, tmp_path
):
    cards = UniqueCards(project, tmp_path)
    start(project, IDLE)
    wait_for(lambda: project.status()["gpus"])
    harness.submit("a")
    harness.start_daemon("--share-with", os.path.basename(psutil.Process().cmdline()[0]))
    harness.wait_reason("a", f"GPU 0 is used by {project.latest.name}")
    cards.set(0, processes={os.getpid(): GIB})
    project.write("end")
    assert harness.wait_start("a") == "0"


@pytest.mark.slow
def test_a_hung_driver_holds_only_the_jobs_that_need_it(project, harness, tmp_path):
    cards = UniqueCards(project, tmp_path)
    harness.submit("gpu")
    harness.submit("cpu", "--gpus", "0", env=project.env | {"LD_LIBRARY_PATH": ""})
    cards.hang(True)
    harness.start_daemon()
    assert harness.wait_start("cpu") == ""
    assert (harness.status().gpu_problem, harness.starts("gpu")) == (
        "the GPU driver does not answer",
        [],
    )
    cards.hang(False)
    assert harness.wait_start("gpu") == "0"


@pytest.mark.slow
def test_a_job_after_a_run_that_failed_is_held_says_why_and_blocks_nobody(project, harness):
    harness.submit("first")
    harness.submit("held", "--after", harness.ids["first"])
    harness.submit("second")
    harness.submit("third", "--after", "second")
    harness.end("first", 3)
    harness.end("third")
    harness.start_daemon("--cpu-jobs", "3")
    why = f"comes after {harness.ids['first']}, which failed"
    harness.wait_reason("held", why)
    wait_for(lambda: why in harness.log)
    harness.wait_start("second")
    assert [job["state"] for job in project.json("queue")] == ["started", "held", "queued"]

    harness.end("second")
    harness.wait_state("third", "completed")
    assert harness.starts("held") == []
    project.guard(*suggested(harness.manifest("held")["reason"]["advice"], "without it:"))
    harness.wait_start("held")
    project.guard(*suggested(project.guard("queue", "cancel", "held", expect=1).stderr, "end it:"))
    harness.wait_state("held", "interrupted")


def test_a_job_that_can_no_longer_start_says_why_and_the_queue_goes_on(project, harness):
    harness.submit("unmounted")
    harness.submit("deleted", "--on", "failed=cat > heard", command=[script(project, IDLE)])
    (project.path / "train.py").unlink()
    shutil.move(harness.folder("unmounted"), project.path / "elsewhere")
    harness.start_daemon()
    reason = harness.wait_state("deleted", "failed")["reason"]
    assert (reason["kind"], reason["message"]) == ("not_started", "train.py: no such script")
    assert "not_started" in (project.path / "heard").read_text()
    assert f"{harness.ids['unmounted']} is passed over" in harness.log

    shutil.move(project.path / "elsewhere", harness.folder("unmounted"))
    harness.wait_start("unmounted")


@pytest.mark.slow
def test_an_urgent_job_borrows_the_card_of_a_preemptible_one_across_a_killed_daemon(
    project, harness, tmp_path
):
    cards = UniqueCards(project, tmp_path)
    with Driver(project, cards) as driver:
        harness.start_daemon()
        harness.submit("low", "--preemptible", command=[script(project, CUDA_TRAINER)])
        trainer = int(project.wait_file("ready").read_text())
        driver.allocate(trainer, GIB // 8)
        cards.set(0, utilization=100)  # a mean, which outlasts the parking
        harness.submit("urgent", "--priority", "1")
        harness.wait_reason("urgent", "keep it busy")
        cards.set(0, utilization=0)
        assert harness.wait_start("urgent") == "0"
        assert (harness.manifest("low")["state"], driver.state(trainer)) == ("parked", CHECKPOINTED)

        harness.kill_daemon()
        harness.start_daemon()
        assert [job["state"] for job in project.json("queue")] == ["started", "parked"]
        harness.end("urgent")
        harness.wait_state("low", "running")
        assert driver.state(trainer) == RUNNING


def test_a_job_that_cannot_be_parked_keeps_its_card(project, harness, tmp_path):
    cards = UniqueCards(project, tmp_path)
    harness.submit("low", "--preemptible")
    harness.start_daemon()
    harness.wait_start("low")
    cards.set(0, processes={wait_for(project.status)["pid"]: GIB // 8})
    harness.submit("urgent", "--priority", "1")
    wait_for(lambda: "cannot be parked, and carries on" in harness.log)
    harness.wait_reason("urgent", f"GPU 0 is used by {harness.ids['low']}")
    assert (harness.manifest("low")["state"], harness.starts("urgent")) == ("running", [])
