"""A real run on a card that is held at its limit, and on a hot CPU."""

import signal
import subprocess

import psutil
import pytest

from support.hot_card import HotCard, heating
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
    wait_thawed,
)
from support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def cards(project, tmp_path):
    return Cards(project, tmp_path)


def into_short_pause(project, cards):
    """The card stays hot, so that this lasts for 4 s."""
    cards.set(0, temperature=82)
    project.wait_state("paused")
    cards.set(0, temperature=70)
    project.wait_state("running")
    cards.set(0, temperature=82)
    wait_frozen(project)
    assert project.status()["state"] == "running"


def test_a_held_run_is_running_and_its_pauses_count_towards_no_timeout(project, cards):
    guard = start(project, FAMILY, "--timeout", "5s")
    card = HotCard(120, 8, sink_c=71)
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


def test_ctrl_z_in_a_short_pause_outlasts_it(project, cards):
    command = [GUARD, "exec", script(project, FAMILY)]
    # In a session of its own, the kernel would discard its SIGTSTP.
    guard = subprocess.Popen(command, cwd=project.path, env=project.env, process_group=0)
    project.wait_file("ready")
    into_short_pause(project, cards)
    guard.send_signal(signal.SIGTSTP)
    wait_for(lambda: psutil.Process(guard.pid).status() == psutil.STATUS_STOPPED)
    cards.set(0, temperature=70)
    assert all(frozen(project))
    guard.send_signal(signal.SIGCONT)
    wait_thawed(project)
    finish(project, guard)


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
