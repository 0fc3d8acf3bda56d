import subprocess
import sys

import psutil
import pytest

from guard.core.units import MIB

from support.trainers import (
    IDLE,
    SAVER,
    events,
    finish,
    good_steps,
    outcome,
    script,
    start,
    wait_frozen,
    wait_statuses,
    wait_thawed,
)

# Every leak here has an end, in case guard fails to give it one.
LEAK = """
def leak(mib):
    kept = []
    for _ in range(mib):
        kept.append(b"x" * 2**20)
        time.sleep(0.001)
    until("end")
"""


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("leak(600)", id="in the trainer"),
        pytest.param("[spawn(lambda: leak(120)) for _ in range(4)]", id="spread over workers"),
        pytest.param(
            "shared = bytearray(b'x') * (80 << 20)\n"
            "def touch(): shared[::4096] = bytes(20480)\n"
            "[spawn(touch) for _ in range(4)]",
            id="by copy-on-write",
        ),
        pytest.param(
            "import mmap; m = mmap.mmap(-1, 400 << 20)\n"
            "[m.write(bytes(2**20)) for _ in range(400)]",
            id="in shared memory",
        ),
    ],
)
@pytest.mark.slow
def test_a_leak_is_stopped(project, body):
    script(project, f"{LEAK}\n{body}\nuntil('end')")
    result = project.guard("exec", "--max-ram", "200M", "train.py", expect=124)
    assert outcome(project) == ("stopped", "ram")
    assert "(limit 200 MiB)" in result.stderr
    assert project.manifest()["peaks"]["ram_bytes"] >= 200 * MIB


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("shared = b'x' * (150 << 20); [spawn() for _ in range(8)]", id="eight forks"),
        pytest.param(
            "import mmap; f = open('data', 'w+b'); f.truncate(400 << 20)\n"
            "m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ); m[::4096]",
            id="a mapped dataset",
        ),
        pytest.param(
            "held = b'x' * (150 << 20); os.mkfifo('never')  # holds its child before exec\n"
            "import ctypes, threading; libc = ctypes.CDLL(None); actions = bytes(256)\n"
            "libc.posix_spawn_file_actions_addopen(actions, 9, b'never', 0, 0)\n"
            "arguments = bytes(8), b'/bin/true', actions, None, bytes(8), None\n"
            "threading.Thread(target=libc.posix_spawn, args=arguments, daemon=True).start()",
            id="a subprocess that has yet to exec",
        ),
    ],
)
@pytest.mark.slow
def test_shared_and_droppable_pages_are_not_held_against_a_run(project, body):
    guard = start(project, f"{body}\n{IDLE}", "--max-ram", "250M")
    wait_statuses(project, 3)
    finish(project, guard)
    assert "paused" not in events(project)


@pytest.mark.slow
def test_a_save_may_pass_the_ram_limit_by_half_and_no_more(project):
    script(
        project,
        f"""{LEAK}
def on_term(*_):
    room = b"x" * (40 << 20)
    save("last.pt", step=1)
    leak(600)
signal.signal(signal.SIGTERM, on_term)
leak(600)
""",
    )
    project.guard("exec", "--max-ram", "300M", "--grace", "1h", "train.py", expect=124)
    assert good_steps(project) == [1]
    assert "no room to save" in project.record("events.jsonl")[-2]["message"]


@pytest.mark.slow
def test_the_timeout_asks_first_and_says_what_was_lost(project):
    script(project, SAVER)
    result = project.guard("exec", "--timeout", "3s", "train.py", expect=124)
    assert outcome(project) == ("stopped", "timeout")
    assert "Last good checkpoint: last.pt, step 7" in result.stderr


@pytest.mark.slow
def test_time_spent_paused_is_neither_a_timeout_nor_a_stall(project):
    guard = project.start("exec", "--timeout", "4s", "--stall-timeout", "4s", "sleep", "100")
    project.wait_state("running")
    project.guard("pause")
    while project.wait_state("paused")["elapsed_s"] < 4.5:
        wait_statuses(project, 1)
    project.guard("resume")
    assert guard.wait() == 124
    attempt = project.manifest()["attempts"][0]
    assert attempt["duration_s"] - attempt["paused_s"] >= 4


@pytest.mark.slow
def test_silence_is_a_stall_but_output_is_not(project):
    script(project, "[(print(i), time.sleep(0.1)) for i in range(30)]; note('quiet'); until('end')")
    project.guard("exec", "--stall-timeout", "2s", "train.py", expect=124)
    assert outcome(project) == ("stopped", "stall")
    assert (project.path / "quiet").exists()


def system_limit(room_mib):
    memory = psutil.virtual_memory()
    return "--max-system-ram", f"{(memory.total - memory.available) // MIB + room_mib}M"


@pytest.mark.system_ram
def test_another_programs_hunger_pauses_the_run_until_it_is_over(project):
    guard = start(project, IDLE, *system_limit(500))
    hunger = "x = b'x' * (1500 << 20); input()"
    with subprocess.Popen([sys.executable, "-c", hunger], stdin=subprocess.PIPE) as hog:
        wait_frozen(project)
        wait_statuses(project, 13)
        assert project.status()["reason"]["kind"] == "system_ram"
        hog.communicate(b"\n")
    wait_thawed(project)
    finish(project, guard)


@pytest.mark.system_ram
def test_a_run_that_fills_the_machine_is_paused_and_then_stopped(project):
    script(project, f"{LEAK}\nleak(4000)")
    project.guard("exec", *system_limit(500), "train.py", expect=124)
    assert outcome(project) == ("stopped", "system_ram")
    assert events(project)[1:3] == ["paused", "stopping"]
