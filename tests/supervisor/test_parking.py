import os
import subprocess
import threading

import pytest

from guard.core.units import GIB, MIB
from guard.process import cuda_checkpoint
from guard.runs.run import RunFolder
from guard.supervisor.control import ask

from support.libcuda import CHECKPOINTED, CUDA_TRAINER, FAILED, RUNNING, Driver
from support.nvml import Cards
from support.trainers import (
    events,
    finish,
    frozen,
    good_steps,
    helper,
    outcome,
    start,
    wait_frozen,
    wait_statuses,
)
from support.waiting import wait_for

BORROWER = 1


@pytest.fixture
def cards(project, tmp_path):
    return Cards(project, tmp_path)


@pytest.fixture
def driver(project, cards):
    with Driver(project, cards) as driver:
        yield driver


def train(project, driver, *options, vram_bytes=GIB):
    guard = start(project, CUDA_TRAINER, *options)
    pid = project.status()["pid"]
    driver.allocate(pid, vram_bytes)
    return guard, pid


@pytest.mark.slow
def test_a_parked_run_leaves_the_card_and_is_restored_only_once_its_vram_is_free(
    project, cards, driver
):
    guard, pid = train(project, driver, "--max-ram", "100M")
    project.guard("pause")  # the driver's calls would block on it for ever
    project.guard("pause", "--release-gpu")
    assert driver.state(pid) == CHECKPOINTED
    project.wait_state("parked")
    wait_frozen(project)

    driver.allocate(BORROWER, 22 * GIB + 600 * MIB)  # enough but for what the driver reserves
    assert "when that is free" in project.guard("resume").stderr
    cards.set(0, temperature=90)
    wait_for(lambda: project.status()["gpus"][0]["temperature_c"] == 90)
    wait_statuses(project, 3)
    assert (project.status()["state"], "Restore" in driver.calls) == ("parked", False)

    driver.allocate(BORROWER, 0)
    wait_for(lambda: project.status()["reason"]["message"] == "its card is too hot")
    assert (project.status()["state"], "Restore" in driver.calls) == ("parked", False)

    cards.set(0, temperature=50)
    project.wait_state("running")
    assert driver.state(pid) == RUNNING
    finish(project, guard)


def test_a_stop_restores_a_parked_run_to_let_it_save_though_its_card_is_too_hot(
    project, cards, driver
):
    guard, _ = train(project, driver)
    project.guard("pause", "--release-gpu")
    cards.set(0, temperature=90)
    wait_for(lambda: project.status()["gpus"][0]["temperature_c"] == 90)
    assert "when that has cooled" in project.guard("resume").stderr
    project.guard("stop")
    guard.wait()
    assert [checkpoint["step"] for checkpoint in project.manifest()["checkpoints"]] == [7]


def test_the_ram_that_holds_its_vram_is_not_held_against_it(project, driver):
    guard, _ = train(project, driver, "--max-ram", "100M")
    driver.may_checkpoint.clear()
    parker = project.start("pause", "--release-gpu")
    wait_for(lambda: "Checkpoint" in driver.calls)
    project.write(f"checkpointed{project.status()['pid']}")
    wait_for(lambda: (project.status()["ram_bytes"] or 0) > 300 * MIB)
    driver.may_checkpoint.set()
    assert parker.wait() == 0
    project.guard("resume")
    finish(project, guard)
    assert events(project).count("parked") == 1  # and its VRAM was never said to be taken


@pytest.mark.slow
def test_the_queues_hold_and_the_users_are_separate(project, driver):
    guard, pid = train(project, driver)
    supervisor = RunFolder(project.latest).read_manifest().attempts[-1].supervisor
    ask(supervisor, "park")
    assert "higher priority" in project.guard("resume", expect=1).stderr
    project.guard("pause")
    ask(supervisor, "unpark")
    assert project.wait_state("paused")["reason"]["kind"] == "user"
    assert driver.state(pid) == RUNNING
    project.guard("resume")
    finish(project, guard)


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("ram", "RAM has room for"),
        ("no vram", "none of its processes"),
        ("ranks", "several ranks"),
        ("managed", "uses managed memory"),
        ("unseen managed", "does not promise that it is unharmed"),
    ],
)
def test_a_run_that_cannot_be_parked_is_left_running(project, driver, obstacle, words):
    project.env["WORLD_SIZE"] = "2" if obstacle == "ranks" else "1"
    project.env["MANAGED_MIB"] = "64" if obstacle == "managed" else ""
    driver.managed_memory = obstacle.endswith("managed")
    vram_bytes = {"ram": 1 << 50, "no vram": 0}.get(obstacle, GIB)
    guard, pid = train(project, driver, vram_bytes=vram_bytes)
    left_by_a_power_cut = '{"pid": 1, "start_ticks": -1, "vram_bytes": {}}'
    cuda_checkpoint.parked_file(project.latest).write_text(left_by_a_power_cut)
    assert words in project.guard("pause", "--release-gpu", expect=1).stderr
    assert (driver.state(pid), frozen(project)) == (RUNNING, [False])
    assert ("Checkpoint" in driver.calls) == (obstacle == "unseen managed")
    finish(project, guard)
    assert "parked" not in events(project)


@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_ending_a_parked_run_lets_it_save_if_it_can_and_never_hangs(project, driver, end, borrowed):
    guard, _ = train(project, driver, "--grace", "1h")
    project.guard("pause", "--release-gpu")
    driver.allocate(BORROWER, 23 * GIB * borrowed)
    getattr(guard, end)()
    wait_for(lambda: not project.processes())
    assert outcome(project)[0] == {"terminate": "interrupted", "kill": "lost"}[end]
    assert good_steps(project) == ([] if borrowed else [7])
    assert ("Restore" in driver.calls) != borrowed


def test_guard_dying_in_the_middle_of_a_move_still_lets_the_trainer_save(project, driver):
    guard, _ = train(project, driver, "--grace", "1h")
    driver.may_checkpoint.clear()
    project.start("pause", "--release-gpu")
    wait_for(lambda: "Checkpoint" in driver.calls)
    guard.kill()
    guard.wait()
    driver.may_checkpoint.set()
    wait_for(lambda: not project.processes())
    assert good_steps(project) == [7]


def test_a_stop_just_after_parking_is_not_misled_by_the_runs_own_last_reading(
    project, cards, driver
):
    cards.set(0, total=1792 * MIB)
    guard, _ = train(project, driver)
    wait_for(lambda: any(gpu["vram_bytes"] for gpu in project.status()["gpus"]))
    driver.may_checkpoint.clear()
    project.start("pause", "--release-gpu")
    wait_for(lambda: "Checkpoint" in driver.calls)
    guard.terminate()
    wait_for(lambda: "signal" in events(project))
    driver.may_checkpoint.set()
    guard.wait()
    assert good_steps(project) == [7]


@pytest.mark.slow
def test_a_move_that_fails_short_of_the_restore_call_does_not_cost_the_run(project, driver):
    guard, pid = train(project, driver)
    driver.may_checkpoint.clear()
    parker = project.start("pause", "--release-gpu")
    wait_for(lambda: "Checkpoint" in driver.calls)
    driver.init_error = 2
    helper(project, "cuda-checkpoint").kill()
    driver.may_checkpoint.set()
    assert parker.wait() == 1
    wait_for(lambda: "cuInit failed" in str(project.status()["reason"]))
    driver.init_error = 0
    project.wait_state("running")
    assert driver.state(pid) == RUNNING
    finish(project, guard)


def parked_sleeper(project, driver, name):
    """Its pid, and the command that restores it."""
    pid = subprocess.Popen(["sleep", "600"], env=project.env).pid
    (folder := project.path / name).mkdir()
    driver.allocate(pid, 15 * GIB)
    park = cuda_checkpoint.command("park", folder, os.getpid(), 1 << 50, pid)
    subprocess.run(park, env=project.env, check=True)
    return pid, cuda_checkpoint.command("restore", folder)


def test_two_runs_that_wait_for_the_same_vram_are_not_both_restored_into_it(project, driver):
    parked = dict(parked_sleeper(project, driver, name) for name in "ab")
    driver.may_restore.clear()
    movers = [subprocess.Popen(command, env=project.env) for command in parked.values()]
    wait_for(lambda: "Restore" in driver.calls)
    threading.Timer(0.5, driver.may_restore.set).start()  # a real one takes seconds
    assert sorted(process.wait() for process in movers) == [0, cuda_checkpoint.NO_ROOM]
    assert FAILED not in map(driver.state, parked)


def test_a_desktops_flicker_does_not_keep_a_run_from_a_card_with_ample_room(project, driver):
    pid, restore = parked_sleeper(project, driver, "a")
    process, growing = subprocess.Popen(restore, env=project.env), iter(range(MIB, GIB, 4096))
    wait_for(lambda: driver.allocate(BORROWER, next(growing)) or process.poll() is not None)
    assert (process.returncode, driver.state(pid)) == (0, RUNNING)
