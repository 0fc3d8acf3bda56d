import os
import shutil

import psutil

from guard.core.units import GIB

from support.libcuda import CHECKPOINTED, CUDA_TRAINER, RUNNING, Driver
from support.queueing import OwnCards
from support.trainers import IDLE, script, start
from support.waiting import wait_for


def test_a_job_runs_as_from_its_submitters_shell_and_is_recorded_as_any_run(project, station):
    station.start_daemon(cwd="/", env=project.env | {"OF_THE_DAEMON": "1"})
    assert station.status().ram_available_bytes > 0
    assert f"pid {station.daemon.pid}" in project.guard("daemon", expect=1).stderr
    project.write("lr.yaml", "lr: 3")
    line = "echo $MINE/$OF_THE_DAEMON $(umask) $PWD {run_id}"
    env = project.env | {"MINE": "mine"}
    done = station.submit("a", "--config", "lr.yaml", command=["sh", "-c", line], env=env, umask=63)
    assert done.stderr == ""

    manifest = station.wait_state("a", "completed")
    printed = project.guard("logs", station.ids["a"]).stdout
    assert printed.split() == ["mine/", "0077", str(project.path), station.ids["a"]]
    assert manifest["config"] == {"lr": 3}
    assert [a["started_at"] for a in manifest["attempts"]] == [manifest["started_at"]]
    wait_for(lambda: not [*station.queue.folder.iterdir()])
    station.daemon.terminate()
    assert (station.daemon.wait(), station.status()) == (0, None)


def test_a_job_waits_for_a_free_cool_card_and_says_what_for(project, station, tmp_path):
    cards = OwnCards(project, tmp_path, 2)
    cards.set(0, processes={os.getpid(): GIB})
    cards.set(1, used=8 * GIB)
    station.start_daemon()
    station.submit("a")
    station.submit("b")
    station.wait_reason("a", f"(pid {os.getpid()}); GPU 1 is used by programs that hold")

    cards.set(1, used=GIB, temperature=80)
    station.wait_reason("a", "waits for GPU 1 to cool")
    wait_for(lambda: "GPU 1 to cool" in station.status().waiting.get(station.ids["a"], ""))
    assert "GPU 1 to cool" in project.guard("queue").stdout
    cards.set(1, temperature=75)
    assert station.wait_start("a") == cards.uuids[1]
    station.wait_reason("b", f"GPU 1 is used by {station.ids['a']}")
    assert "has started" in project.guard("queue", "cancel", "a", expect=1).stderr
    wait_for(project.status)
    # Its guard is as slow to finish as one that hashes a large last checkpoint.
    psutil.Process(station.queue.entries()[0].start.process.pid).suspend()
    station.end("a")
    assert station.wait_start("b") == cards.uuids[1]


def test_the_card_of_a_plain_run_is_not_free_even_before_the_driver_lists_it(
    project, station, tmp_path
):
    cards = OwnCards(project, tmp_path)
    start(project, IDLE)
    wait_for(lambda: project.status()["gpus"])
    station.submit("a")
    station.start_daemon("--share-with", os.path.basename(psutil.Process().cmdline()[0]))
    station.wait_reason("a", f"GPU 0 is used by {project.latest.name}")
    cards.set(0, processes={os.getpid(): GIB})
    project.write("end")
    assert station.wait_start("a") == cards.uuids[0]


def test_a_hung_driver_holds_only_the_jobs_that_need_it(project, station, tmp_path):
    cards = OwnCards(project, tmp_path)
    station.submit("gpu")
    station.submit("cpu", "--gpus", "0", env=project.env | {"LD_LIBRARY_PATH": ""})
    cards.hang(True)
    station.start_daemon()
    assert station.wait_start("cpu") == ""
    assert (station.status().gpu_problem, station.starts("gpu")) == (
        "the GPU driver does not answer",
        [],
    )
    cards.hang(False)
    assert station.wait_start("gpu") == cards.uuids[0]


def test_a_job_after_a_run_that_failed_is_held_says_why_and_blocks_nobody(project, station):
    station.submit("first")
    station.submit("held", "--after", station.ids["first"])
    station.submit("second")
    station.submit("third", "--after", "second")
    station.end("first", 3)
    station.end("third")
    station.start_daemon("--cpu-jobs", "3")
    why = f"comes after {station.ids['first']}, which failed"
    station.wait_reason("held", why)
    wait_for(lambda: why in station.log)
    station.wait_start("second")
    assert [job["state"] for job in project.json("queue")] == ["started", "held", "queued"]

    station.end("second")
    station.wait_state("third", "completed")
    assert station.starts("held") == []
    project.guard("queue", "release", "held")
    station.wait_start("held")


def test_a_job_that_can_no_longer_start_says_why_and_the_queue_goes_on(project, station):
    station.submit("unmounted")
    station.submit("deleted", "--on", "failed=cat > heard", command=[script(project, IDLE)])
    (project.path / "train.py").unlink()
    shutil.move(station.folder("unmounted"), project.path / "elsewhere")
    station.start_daemon()
    reason = station.wait_state("deleted", "failed")["reason"]
    assert (reason["kind"], reason["message"]) == ("not_started", "train.py: no such script")
    assert "not_started" in (project.path / "heard").read_text()
    assert f"{station.ids['unmounted']} is passed over" in station.log

    shutil.move(project.path / "elsewhere", station.folder("unmounted"))
    station.wait_start("unmounted")


def test_an_urgent_job_borrows_the_card_of_a_preemptible_one_across_a_killed_daemon(
    project, station, tmp_path
):
    cards = OwnCards(project, tmp_path)
    with Driver(project, cards) as driver:
        station.start_daemon()
        station.submit("low", "--preemptible", command=[script(project, CUDA_TRAINER)])
        trainer = int(project.wait_file("ready").read_text())
        driver.allocate(trainer, GIB // 8)
        cards.set(0, utilization=100)  # a mean, which outlasts the parking
        station.submit("urgent", "--priority", "1")
        station.wait_reason("urgent", "keep it busy")
        cards.set(0, utilization=0)
        assert station.wait_start("urgent") == cards.uuids[0]
        assert (station.manifest("low")["state"], driver.state(trainer)) == ("parked", CHECKPOINTED)

        station.kill_daemon()
        station.start_daemon()
        assert [job["state"] for job in project.json("queue")] == ["started", "parked"]
        station.end("urgent")
        station.wait_state("low", "running")
        assert driver.state(trainer) == RUNNING


def test_a_job_that_cannot_be_parked_keeps_its_card(project, station, tmp_path):
    cards = OwnCards(project, tmp_path)
    station.submit("low", "--preemptible")
    station.start_daemon()
    station.wait_start("low")
    cards.set(0, processes={wait_for(project.status)["pid"]: GIB // 8})
    station.submit("urgent", "--priority", "1")
    wait_for(lambda: "cannot be parked, and carries on" in station.log)
    station.wait_reason("urgent", f"GPU 0 is used by {station.ids['low']}")
    assert (station.manifest("low")["state"], station.starts("urgent")) == ("running", [])
