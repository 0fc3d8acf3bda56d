"""A real run on a card that is held at its limit, and on a hot CPU."""

import subprocess
import time

import pexpect
import psutil
import pytest

from guard.core.units import GIB

from support.hot_card import HotCard, heating, into_hold, into_short_pause
from support.libcuda import CHECKPOINTED, CUDA_TRAINER, RUNNING, Driver
from support.nvml import Cards
from support.project import GUARD
from support.stepper import finish as finish_resumed
from support.stepper import stepper, train
from support.sysfs import write_tree
from support.trainers import (
    FAMILY,
    events,
    finish,
    frozen,
    job,
    script,
    start,
    wait_frozen,
    wait_statuses,
    wait_thawed,
)
from support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def cards(project, tmp_path):
    return Cards(project, tmp_path)


def test_a_held_run_is_running_and_its_pauses_count_towards_no_timeout(project, cards):
    guard = start(project, FAMILY, "--timeout", "5s")
    card = HotCard(120, 20, sink_c=72)  # any faster, and a late reading would end the hold
    with heating(card, cards, psutil.Process(project.status()["pid"])):
        wait_for(lambda: project.status()["duty_fraction"])
        assert "held" in project.guard("status").stdout
        wait_frozen(project)
        wait_thawed(project)
        assert guard.wait() == 124
    attempt = project.manifest()["attempts"][0]
    assert attempt["duration_s"] - attempt["paused_s"] == pytest.approx(card.worked_s, abs=1.5)
    assert events(project)[:5] == ["started", "paused", "resumed", "holding", "stopping"]
    assert project.status()["duty_fraction"] is None


def test_a_stop_in_a_short_pause_saves_a_snapshot(project, cards):
    guard = train(project, "exec", stepper(project))
    into_short_pause(project, cards)
    project.guard("stop")
    assert "no work is lost" in guard.communicate()[1]
    cards.set(0, temperature=70)
    assert "resumed exactly" in finish_resumed(project).stderr


def test_guards_death_in_a_short_pause_leaves_nothing_frozen(project, cards):
    guard = start(project, FAMILY)
    into_short_pause(project, cards)
    guard.kill()
    wait_for(lambda: job(project) == [])


def test_a_stop_in_a_short_pause_waits_for_the_next_file_of_a_save(project, cards):
    body = """
    note("ready")
    for name in ("model", "optimizer"):
        until(name)
        save(f"{name}.pt", step=7)
    until("end")
    """
    guard = start(project, body)
    into_hold(project, cards)
    project.write("model")
    project.wait_file("model.pt")
    cards.set(0, temperature=82)
    wait_frozen(project)
    project.write("optimizer")
    time.sleep(3)  # as long as a stop waits for a next file
    project.guard("stop")
    guard.wait()
    assert (project.path / "optimizer.pt").exists()


def test_a_held_run_is_parked_and_comes_back_to_its_hold(project, cards):
    with Driver(project, cards) as driver:
        guard = start(project, CUDA_TRAINER)
        driver.allocate(pid := project.status()["pid"], GIB)
        into_short_pause(project, cards)
        for _ in ("in a short pause", "between two"):
            project.guard("pause", "--release-gpu")
            assert driver.state(pid) == CHECKPOINTED
            wait_frozen(project)
            cards.set(0, temperature=70)
            project.guard("resume")
            wait_thawed(project)
            assert driver.state(pid) == RUNNING
            wait_for(lambda: project.status()["duty_fraction"])
        finish(project, guard)
    assert [events(project).count(name) for name in ("holding", "released")] == [1, 0]


@pytest.mark.parametrize("wrapper", ["", "timeout 999"], ids=["plain", "lent the terminal"])
def test_ctrl_z_and_fg_work_in_a_short_pause_and_between_two(project, cards, wrapper):
    name = script(project, "note('ready'); print(input().upper())")
    env = project.env | {"PS1": "<shell>", "HISTFILE": ""}
    with pexpect.spawn("bash --norc --noediting -i", cwd=project.path, env=env, timeout=60) as bash:
        bash.sendline(f"guard exec {wrapper} python {name}")
        project.wait_file("ready")
        into_hold(project, cards)
        for temperature_c in (82, 70):
            wait_statuses(project)  # by now, its read has got it the terminal
            cards.set(0, temperature=temperature_c)
            wait_for(lambda is_hot=temperature_c == 82: all(frozen(project)) == is_hot)
            wait_statuses(project, 1)
            bash.sendcontrol("z")
            cards.set(0, temperature=70)
            bash.expect("Stopped.*<shell>")
            wait_frozen(project)
            bash.sendline("fg")
            project.wait_state("running")
        bash.sendline("ada")
        bash.expect_exact("ADA")
        project.wait_state("completed")


def test_a_pause_by_hand_outlasts_a_short_one(project, cards):
    guard = start(project, FAMILY)
    into_short_pause(project, cards)
    project.guard("pause")
    cards.set(0, temperature=70)
    paused_s = project.status()["paused_s"]
    wait_for(lambda: project.status()["paused_s"] > paused_s + 2)
    assert all(frozen(project))
    project.guard("resume")
    wait_thawed(project)
    finish(project, guard)


def test_a_hot_cpu_pauses_a_run(project, tmp_path):
    chip = tmp_path / "class/hwmon/hwmon0"
    write_tree(chip, {"name": "k10temp", "temp1_input": 95_000})
    mounted = f'mount --bind {tmp_path}/class /sys/class && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "sh"]
    if subprocess.run([*command, "true"]).returncode:
        pytest.skip("this machine allows no user namespaces")
    command += [GUARD, "exec", "--cpu-pause-temp", "90", "sleep", "2"]
    with subprocess.Popen(command, cwd=project.path, env=project.env) as guard:
        assert project.wait_state("paused")["reason"]["kind"] == "cpu_temp"
        wait_for(lambda: project.status()["cpu_temperature_c"] == 95)
        assert "95 °C" in project.guard("status").stdout
        write_tree(chip, {"temp1_input": 83_000})
    assert guard.returncode == 0
