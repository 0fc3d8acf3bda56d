import pytest

from guard.sensors.gpu import VISIBILITY_VARIABLES

from support.job_queue import QueueHarness, UniqueCards
from support.waiting import wait_for


@pytest.mark.slow
def test_two_users_queues_do_not_both_start_on_a_card_that_shows_neither_yet(
    project, harness, tmp_path
):
    UniqueCards(project, tmp_path)
    unseen = ["env", "-u", "GUARD_RUN_DIR"]  # as another user's environment cannot be read
    harness.submit("a", command=[*unseen, "sh", "-c", "until [ -e end ]; do sleep 0.1; done"])
    harness.start_daemon()
    harness.wait_state("a", "running")

    project.env["XDG_STATE_HOME"] = str(tmp_path / "another")
    other = QueueHarness(project)
    other.submit("b")
    other.start_daemon()
    wait_for(lambda: other.starts("b") or "another user" in str(other.manifest("b")["reason"]))
    assert other.starts("b") == []
    project.write("end")
    assert other.wait_start("b") == "0"


def test_no_vendors_device_list_passes_from_the_submitter_to_the_job(project, harness):
    env = project.env | dict.fromkeys(VISIBILITY_VARIABLES, "7")
    harness.submit("a", "--gpus", "0", command=["sh", "-c", "env > seen"], env=env)
    harness.start_daemon()
    harness.wait_state("a", "completed")
    seen = (project.path / "seen").read_text().splitlines()
    assert not {f"{name}=7" for name in VISIBILITY_VARIABLES} & {*seen}
