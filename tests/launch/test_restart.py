import signal
import subprocess

import pytest

from guard.core.units import GIB
from guard.launch.preflight import DRAIN_S, footprints, undrained, unfit
from guard.launch.restart import back_off_s, calls_for_restart
from guard.runs.checkpoints import idle_attempts
from guard.runs.records import Attempt, Checkpoint, Gpu, Limits, Manifest, Reason, Status

from support.nvml import Cards
from support.resumable import RESUME_ARGS, started_from, trainer
from support.trainers import STUBBORN, events, outcome, start
from support.waiting import wait_for

PIPE = {"stderr": subprocess.PIPE, "text": True}


def hear(guard, words):
    assert any(words in line for line in guard.stderr)


@pytest.mark.slow
def test_a_restart_waits_for_the_card_to_drain_and_cool(project, tmp_path):
    cards = Cards(project, tmp_path)
    guard = project.start("exec", "--restart", 1, *RESUME_ARGS, trainer(project, "hold-3"), **PIPE)
    project.wait_file("holding")
    cards.set(0, processes={wait_for(project.status)["pid"]: 10 * GIB})
    wait_for(lambda: project.status()["gpus"][0]["vram_bytes"])
    cards.set(0, temperature=90)
    hear(guard, "10 GiB of VRAM on GPU 0 has yet to drain")
    (project.path / "hold-3").unlink()
    cards.set(0, processes={}, temperature=80)
    hear(guard, "must cool to 75")
    assert started_from(project) == [0]
    cards.set(0, temperature=60)
    assert guard.wait() == 0
    assert started_from(project) == [0, 2]
    assert [a["state"] for a in project.manifest()["attempts"]] == ["stopped", "completed"]


@pytest.mark.slow
def test_a_save_torn_in_place_gives_way_to_the_safety_copy(project):
    command = trainer(project, "hold-2", "tear-2"), "--file", "ckpt.pt"
    guard = project.start("exec", "--restart", 1, *RESUME_ARGS, *command)
    wait_for(lambda: project.status().get("protected_checkpoint"))
    (project.path / "hold-2").unlink()
    assert guard.wait() == 0
    assert started_from(project) == [0, 1]
    assert (project.latest / "set-aside/ckpt.pt").stat().st_size == 500


@pytest.mark.slow
def test_it_gives_up_on_attempts_that_make_no_progress(project):
    done = project.guard("exec", "--restart", 9, "sh", "-c", "exit 7", expect=7)
    assert "knows no way to tell this script its checkpoint" in done.stderr
    assert "3 attempts in a row made no progress" in done.stderr
    assert len(project.manifest()["attempts"]) == 3


def test_it_never_starts_again_from_step_0_over_good_checkpoints(project):
    done = project.guard("exec", "--restart", 1, trainer(project, "crash-2"), expect=3)
    assert "not restarting: guard does not know how" in done.stderr
    assert started_from(project) == [0]


@pytest.mark.parametrize("how", ["stop", "ctrl-c"])
def test_a_person_can_end_the_wait_before_a_restart(project, tmp_path, how):
    cards = Cards(project, tmp_path)
    guard = start(project, STUBBORN, "--restart", 1, "--grace", 0, **PIPE)
    cards.set(0, temperature=90)
    hear(guard, "waiting to resume")
    if how == "stop":
        assert "will not be restarted" in project.guard("stop").stderr
    else:
        guard.send_signal(signal.SIGINT)
    assert guard.wait() == (128 + signal.SIGTERM if how == "stop" else -signal.SIGINT)
    assert outcome(project) == ("stopped", "gpu_temp")
    assert events(project)[-2:] == ["restarting", "gave_up"]


def test_a_stop_that_comes_while_a_limit_is_stopping_the_run_is_not_forgotten(project):
    guard = start(project, STUBBORN, "--restart", 1, "--stall-timeout", "2s")
    project.wait_file("asked")
    project.guard("stop", "--now")
    assert guard.wait() == 124
    assert "restarting" not in events(project)


def manifest(state="failed", kind="exit", durations=(1,), starts=(), saves=()):
    began = dict(enumerate(starts, 1))
    attempts = [
        Attempt(number=n, started_at="", duration_s=seconds, resumed_from=began.get(n))
        for n, seconds in enumerate(durations, 1)
    ]
    common = {"path": "c.pt", "role": "resume", "state": "intact", "written_at": ""}
    checkpoints = [
        Checkpoint(number=n, attempt=attempt, step=step, **common)
        for n, (attempt, step) in enumerate(saves, 1)
    ]
    facts = {"run_id": "r", "name": "r", "command": [], "cwd": "/", "started_at": ""}
    reason = Reason(kind, "")
    return Manifest(state=state, reason=reason, attempts=attempts, checkpoints=checkpoints, **facts)


@pytest.mark.parametrize(
    ("state", "kind", "restarts"),
    [
        ("failed", "cuda_oom", True),
        ("stopped", "stall", True),
        ("stopped", "timeout", False),
        ("stopped", "diverged", False),
        ("interrupted", "user", False),
        ("interrupted", "signal", False),
        ("completed", "", False),
    ],
)
def test_only_a_crash_or_a_limit_on_the_machine_calls_for_a_restart(state, kind, restarts):
    assert calls_for_restart(manifest(state, kind)) == restarts


def test_saving_the_same_step_again_is_no_progress():
    history = {"durations": [1, 1, 1], "starts": [None, 1, 2]}
    assert idle_attempts(manifest(saves=[(1, 10), (2, 10), (3, 10)], **history), 1) == 2
    assert idle_attempts(manifest(saves=[(1, 10), (2, 10), (3, 11)], **history), 1) == 0
    assert idle_attempts(manifest(saves=[(1, 10), (2, 10), (3, 10)], **history), 3) == 1


def test_the_back_off_doubles_up_to_a_cap_until_an_attempt_lasts():
    runs = ([5], [5] * 4, [5] * 30, [5, 5, 5, 3600])
    assert [back_off_s(manifest(durations=run), 1) for run in runs] == [1, 8, 300, 1]


def card(used_gib, own_gib=None):
    own = None if own_gib is None else own_gib * GIB
    return Gpu(uuid="a", vram_used_bytes=used_gib * GIB, vram_bytes=own, vram_total_bytes=24 * GIB)


def held(*cards):
    return footprints(
        Status(run_id="", attempt=1, state="running", time="", gpus=[c]) for c in cards
    )


@pytest.mark.parametrize("seen", [(card(2, 0), card(12, 10), card(12, 0)), (card(2), card(12))])
def test_vram_has_drained_when_only_the_others_is_left_or_in_the_end(seen):
    assert undrained([card(12)], held(*seen), Limits(), 1)
    assert not undrained([card(2)], held(*seen), Limits(), 1)
    assert not undrained([card(12)], held(*seen), Limits(), DRAIN_S)


def test_on_a_shared_card_a_resume_waits_only_for_room_and_for_the_pause_temperature():
    limits = Limits(shares_gpu=True, gpu_pause_temp_c=82.0, gpu_resume_temp_c=80.0)
    assert not undrained([card(16)], held(card(8, 6)), limits, 1)
    assert "4 GiB of VRAM free" in undrained([card(20)], held(card(8, 6)), limits, 1)
    assert not unfit([Gpu(uuid="a", temperature_c=81)], held(card(8, 6)), limits)
    assert "cool to 81" in unfit([Gpu(uuid="a", temperature_c=82)], held(card(8, 6)), limits)


def test_a_card_that_another_job_has_filled_is_waited_for():
    assert "4 GiB of VRAM free" in unfit([card(20)], held(card(10, 10)), Limits())
    assert not unfit([card(12)], held(card(10, 10)), Limits())
