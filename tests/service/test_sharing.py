import json

from guard.core.units import GIB

from support.libcuda import CUDA_TRAINER, Driver
from support.queueing import OwnCards, Station
from support.trainers import IDLE, script
from support.waiting import wait_for


def test_two_users_queues_do_not_both_start_on_a_card_that_shows_neither_yet(
    project, station, tmp_path
):
    cards = OwnCards(project, tmp_path)
    unseen = ["env", "-u", "GUARD_RUN_DIR"]  # as another user's environment cannot be read
    station.submit("a", command=[*unseen, "sh", "-c", "until [ -e end ]; do sleep 0.1; done"])
    station.start_daemon()
    station.wait_state("a", "running")

    project.env["XDG_STATE_HOME"] = str(tmp_path / "another")
    other = Station(project)
    other.submit("b")
    other.start_daemon()
    wait_for(lambda: other.starts("b") or "another user" in str(other.manifest("b")["reason"]))
    assert other.starts("b") == []
    project.write("end")
    assert other.wait_start("b") == cards.uuids[0]


def test_a_job_is_not_brought_back_because_its_own_load_outlasts_its_parking(
    project, station, tmp_path
):
    cards = OwnCards(project, tmp_path)
    with Driver(project, cards) as driver:
        station.start_daemon()
        station.submit("low", "--preemptible", command=[script(project, CUDA_TRAINER)])
        driver.allocate(int(project.wait_file("ready").read_text()), GIB // 8)
        cards.set(0, utilization=100)
        station.submit("urgent", "--priority", "1")
        wait_for(lambda: "Checkpoint" in driver.calls)
        wait_for(lambda: "Restore" in driver.calls or "busy" in str(station.status().waiting))
        assert "Restore" not in driver.calls
        cards.set(0, utilization=0)
        station.wait_start("urgent")


def test_the_hooks_of_a_job_that_can_no_longer_start_hear_of_it(project, station):
    station.submit("a", "--on", "failed=cat > heard", command=[script(project, IDLE)])
    (project.path / "train.py").unlink()
    station.start_daemon()
    station.wait_state("a", "failed")
    assert json.loads((project.path / "heard").read_text())["kind"] == "not_started"
