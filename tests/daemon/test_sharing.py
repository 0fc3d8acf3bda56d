from support.queueing import OwnCards, Station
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
