import pytest

from guard.core.units import GIB

from support.nvml import Cards
from support.trainers import (
    FAMILY,
    IDLE,
    STUBBORN,
    events,
    finish,
    frozen,
    job,
    outcome,
    start,
    wait_frozen,
    wait_statuses,
    wait_thawed,
    wait_warning,
)
from support.waiting import wait_for


@pytest.fixture
def cards(project, tmp_path):
    return Cards(project, tmp_path, count=2)


def put_on_card(project, cards, card, vram_bytes=GIB):
    cards.set(card, processes={project.status()["pid"]: vram_bytes})
    wait_for(lambda: [gpu["uuid"] for gpu in project.status()["gpus"]] == [cards.uuids[card]])


@pytest.mark.slow
def test_heat_freezes_the_whole_tree_and_cooling_wakes_it_and_more_heat_ends_it(project, cards):
    guard = start(project, FAMILY)
    put_on_card(project, cards, 1)
    cards.set(0, temperature=95)
    cards.set(1, temperature=81)
    wait_statuses(project)
    assert frozen(project) == [False] * 4

    cards.set(1, temperature=82)
    wait_frozen(project)
    assert project.wait_state("paused")["reason"]["kind"] == "gpu_temp"
    assert "still paused: GPU 1 is at 82 °C" in project.guard("resume", expect=1).stderr
    cards.set(1, temperature=75)
    wait_thawed(project)
    project.wait_state("running")

    cards.set(1, temperature=87)
    assert guard.wait() == 124
    assert outcome(project) == ("stopped", "gpu_temp")
    assert project.manifest()["peaks"]["temperature_c"] == 87
    assert events(project)[:4] == ["started", "paused", "resumed", "stopping"]
    assert job(project) == []


@pytest.mark.slow
def test_the_abort_temperature_cuts_a_long_grace_short(project, cards):
    guard = start(project, STUBBORN, "--grace", "1h")
    cards.set(0, temperature=90)
    assert guard.wait() == 124
    assert (project.path / "asked").exists()
    assert project.manifest()["attempts"][0]["child_exit_code"] == 137


def test_only_the_runs_own_vram_counts(project, cards):
    guard = start(project, IDLE, "--max-vram", "2G")
    put_on_card(project, cards, 0)
    pid = project.status()["pid"]
    cards.set(0, processes={pid: GIB, 1: 20 * GIB})
    wait_for(lambda: project.status()["gpus"][0]["vram_used_bytes"] > 20 * GIB)
    assert project.status()["state"] == "running"
    cards.set(0, processes={pid: 2 * GIB})
    assert guard.wait() == 124
    assert outcome(project) == ("stopped", "vram")


def test_a_pause_that_lasts_too_long_becomes_a_stop(project, cards):
    cards.set(0, temperature=84)
    project.guard("exec", "--max-pause", "1s", "sleep", "100", expect=124)
    assert outcome(project) == ("stopped", "gpu_temp")


def test_an_overheated_machine_refuses_the_run_unless_it_may_wait(project, cards):
    cards.set(0, temperature=88)
    assert "GPU 0 is at 88 °C" in project.guard("exec", "true", expect=124).stderr
    with (project.path / "said").open("w") as said:
        guard = project.start("exec", "--wait", "true", stderr=said)
    wait_for(lambda: "waiting to start" in (project.path / "said").read_text())
    assert not project.runs_dir.exists()
    cards.set(0, temperature=60)
    assert guard.wait() == 0


def test_a_gpu_limit_with_no_gpu_says_so_even_in_the_shortest_run(project):
    project.env["CUDA_VISIBLE_DEVICES"] = project.env["HIP_VISIBLE_DEVICES"] = "-1"
    assert "warning" not in project.guard("exec", "true").stderr
    said = project.guard("exec", "--max-vram", "8G", "true").stderr
    assert "--max-vram cannot be enforced: guard sees no GPU" in said


@pytest.mark.slow
def test_a_hung_driver_never_ends_a_pause_nor_disables_the_rest(project, cards):
    guard = start(project, IDLE)
    cards.set(0, temperature=83)
    wait_frozen(project)
    cards.hang(True)
    wait_warning(project, "driver does not answer")
    wait_for(lambda: project.status()["gpus"][0]["temperature_c"] is None)
    assert frozen(project) == [True]
    project.guard("stop")
    assert guard.wait() == 143


@pytest.mark.slow
def test_a_driver_hung_from_the_start_does_not_keep_the_run_from_its_limits(project, cards):
    cards.hang(True)
    project.guard("exec", "--timeout", "0.5", "sleep", "100", expect=124)
    assert outcome(project) == ("stopped", "timeout")


def test_a_lost_card_is_named_and_the_run_carries_on(project, cards):
    guard = start(project, IDLE)
    cards.set(1, lost=True)
    wait_warning(project, "GPU 1 no longer answers")
    finish(project, guard)


def test_a_card_that_was_hidden_at_the_start_is_watched_once_the_script_uses_it(project, cards):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    guard = start(project, IDLE)
    cards.set(1, temperature=95, processes={project.status()["pid"]: GIB})
    guard.wait(60)
    assert project.manifest()["reason"]["kind"] == "gpu_temp"
