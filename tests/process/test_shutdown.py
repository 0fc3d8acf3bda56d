import os
import signal
import subprocess

import pytest

from support.trainers import (
    FAMILY,
    IDLE,
    SAVER,
    STUBBORN,
    events,
    finish,
    frozen,
    good_steps,
    helper,
    job,
    outcome,
    script,
    start,
    wait_frozen,
    wait_statuses,
    wait_thawed,
)
from support.waiting import wait_for

SLOW_SAVE = """
from support.checkpoint_files import torch_bytes
def slow_save(path, step, seconds):
    data = torch_bytes(step=step, optimizer=True, size_bytes=40_000)
    with open(path, "wb", buffering=0) as file:
        for start in range(0, len(data), 2000):
            file.write(data[start : start + 2000])
            note("saving")
            time.sleep(seconds / 40)
"""


def test_pause_and_resume_by_hand_reach_every_process(project):
    guard = start(project, FAMILY)
    project.guard("pause")
    wait_frozen(project)
    assert len(frozen(project)) == 4
    assert project.wait_state("paused")["reason"]["kind"] == "user"
    job(project)[0].resume()
    wait_frozen(project)
    project.guard("resume")
    wait_thawed(project)
    finish(project, guard)


@pytest.mark.slow
def test_a_paused_trainer_is_woken_to_save_and_is_not_completed_for_exiting_0(project):
    guard = start(project, SAVER)
    project.guard("pause")
    said = project.guard("stop").stderr
    assert "checkpoint: last.pt, step 7; no work is lost from before the stop." in said
    assert guard.wait() == 0
    assert outcome(project) == ("interrupted", "user")
    assert "has ended (interrupted)" in project.guard("pause", expect=1).stderr


def test_a_trainer_that_will_not_end_is_killed_after_the_grace(project):
    guard = start(project, STUBBORN, "--grace", "1s")
    project.guard("stop")
    assert guard.wait() == 137
    assert (project.path / "asked").exists()


@pytest.mark.parametrize("impatience", ["ctrl-c", "--now"])
def test_the_grace_can_be_cut_short(project, impatience):
    guard = start(project, STUBBORN, "--grace", "1h")
    project.guard("stop", "--no-wait")
    project.wait_file("asked")
    if impatience == "--now":
        project.guard("stop", "--now")
    else:
        guard.send_signal(signal.SIGINT)
    assert guard.wait() == 137


def test_the_stop_signal_can_be_chosen(project):
    body = f"signal.signal(signal.SIGUSR1, lambda *_: os._exit(42))\n{IDLE}"
    guard = start(project, body, "--stop-signal", "usr1")
    guard.terminate()
    assert guard.wait() == 42


@pytest.mark.slow
def test_a_save_under_way_finishes_before_the_signal(project):
    guard = start(
        project, f"{SLOW_SAVE}\nnote('ready'); until('go'); slow_save('c.pt', 3, 2)\n{IDLE}"
    )
    project.write("go")
    project.wait_file("saving")
    guard.terminate()
    assert guard.wait() == 143
    assert good_steps(project) == [3]
    assert "that is being written" in (project.latest / "events.jsonl").read_text()


@pytest.mark.slow
def test_a_wait_for_a_saves_next_file_does_not_say_that_one_is_being_written(project):
    guard = start(project, f"save('checkpoint-1/model-00001-of-00002.bin')\n{IDLE}")
    guard.terminate()
    wait_for(lambda: "waiting" in events(project))
    project.guard("stop", "--now")
    guard.wait()
    assert "waiting in case" in (project.latest / "events.jsonl").read_text()


@pytest.mark.slow
def test_the_grace_stretches_while_a_save_grows(project):
    handler = "signal.signal(signal.SIGTERM, lambda *_: (slow_save('c.pt', 3, 3), os._exit(0)))"
    guard = start(project, f"{SLOW_SAVE}\n{handler}\n{IDLE}", "--grace", "1.5s")
    guard.terminate()
    assert guard.wait() == 0
    assert good_steps(project) == [3]


@pytest.mark.slow
def test_stop_after_checkpoint_waits_for_the_next_one(project):
    guard = start(
        project, f"save('a.pt', step=1); note('ready'); until('go'); save('b.pt', step=2)\n{IDLE}"
    )
    project.guard("stop", "--after-checkpoint", "--no-wait")
    wait_statuses(project)
    assert project.status()["state"] == "running"
    project.write("go")
    assert guard.wait() == 143
    assert good_steps(project) == [1, 2]


@pytest.mark.slow
def test_a_shell_does_not_go_on_and_its_pipeline_lets_the_trainer_save(project):
    script(project, SAVER)
    project.write("train.sh", "trap 'echo caught' TERM\npython train.py | tee log\ntouch next\n")
    guard = project.start("exec", "bash", "train.sh")
    project.wait_file("ready")
    project.guard("pause")
    wait_frozen(project)
    project.guard("stop")
    assert guard.wait() == 0
    assert good_steps(project) == [7]
    assert (project.path / "log").read_text() == "saving\n"
    assert not (project.path / "next").exists()


def test_a_shell_that_is_the_whole_job_gets_the_signal_itself(project):
    guard = project.start(
        "exec", "bash", "-c", "trap 'exit 9' TERM; : >ready; while :; do sleep .1; done"
    )
    project.wait_file("ready")
    guard.terminate()
    assert guard.wait() == 9


def test_daemons_are_swept_when_the_script_ends_even_if_they_resist(project):
    script(
        project,
        """
        def daemon():
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork():
                os._exit(0)
        os.waitpid(spawn(daemon), 0)
        """,
    )
    project.guard("exec", "--grace", "0.5", "train.py")
    assert outcome(project) == ("completed", None)
    assert events(project)[-4:] == ["swept", "warning", "killed", "ended"]
    assert project.processes() == []


@pytest.mark.slow
def test_a_trainer_under_a_python_wrapper_is_the_one_asked(project):
    script(project, SAVER, "inner.py")
    guard = start(project, "subprocess.run([sys.executable, 'inner.py']); note('next')")
    guard.terminate()
    assert guard.wait() == 0
    assert good_steps(project) == [7]
    assert not (project.path / "next").exists()


@pytest.mark.slow
def test_a_save_that_outlives_its_script_is_not_torn_and_what_is_left_is_named(project):
    script(project, f"{SLOW_SAVE}\nspawn(lambda: slow_save('c.pt', 3, 4)); until('saving')")
    assert "left python" in project.guard("exec", "train.py").stderr
    assert good_steps(project) == [3]


def test_stop_after_checkpoint_holds_out_for_a_resume_point(project):
    body = """
        from support.checkpoint_files import write_torch
        save("last.pt", step=1); note("ready"); until("go")
        write_torch("best.pt", step=2); until("more")
        save("last.pt", step=2); until("end")
        """
    guard = start(project, body)
    wait_for(lambda: good_steps(project))
    project.guard("stop", "--after-checkpoint", "--no-wait")
    project.write("go")
    wait_for(lambda: good_steps(project) == [1, 2])
    project.write("more")
    assert guard.wait() == 143
    assert good_steps(project) == [1, 2, 2]


@pytest.mark.parametrize("options", [[], ["--ignore", "*.h5"]])
@pytest.mark.slow
def test_a_log_with_a_checkpoints_name_does_not_put_off_the_stop(project, options):
    body = """
        with open("preds.h5", "wb", buffering=0) as file:
            note("ready")
            while file.write(b"x"):
                time.sleep(0.05)
        """
    guard = start(project, body, "--grace", "1s", *options)
    guard.terminate()
    assert guard.wait() == 143
    assert ("waiting" in events(project)) == (not options)


def test_a_typo_in_the_settings_does_not_keep_a_run_from_being_stopped(project):
    guard = start(project, IDLE)
    project.write("guard.toml", 'max-rma = "8G"')
    assert "max-rma" in project.guard("stop").stderr
    assert guard.wait() == 143


# Prints more than a pipe holds before it saves.
TALKER = SAVER.replace('print("saving")', 'print("x" * 99_999, "saving", sep="\\n", flush=True)')
LOGGER = """
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
note("reading")
note("log", sys.stdin.read())
"""
WRAPPER = """
if sys.argv[1:]:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
for line in subprocess.Popen([sys.executable, "train.py"], stdout=subprocess.PIPE).stdout:
    pass
note("next")
"""


@pytest.mark.parametrize(
    ("line", "log"),
    [
        ('python train.py | while read -r line; do echo "$line"; done > log', "log"),
        ("python train.py | grep saving | python logger.py", "log"),
        ("python train.py > >(sort > log)", "log"),
        ("text=$(python train.py)", "guard-runs/latest/output.log"),
        ("while read -r line; do :; done < <(python train.py)", "guard-runs/latest/output.log"),
        ("python wrapper.py", "guard-runs/latest/output.log"),
        ("python wrapper.py exits", None),
        ("yes | python train.py", None),
    ],
)
@pytest.mark.slow
def test_whatever_reads_a_trainers_output_lets_it_save(project, line, log):
    for name, body in {"train.py": TALKER, "logger.py": LOGGER, "wrapper.py": WRAPPER}.items():
        script(project, body, name)
    project.write("train.sh", f"{line}\ntouch next\n")
    guard = project.start("exec", "--grace", "20", "bash", "train.sh", stdout=subprocess.DEVNULL)
    project.wait_file("ready")
    if "logger" in line:
        project.wait_file("reading")
    guard.terminate()
    guard.wait()
    assert good_steps(project) == [7]
    assert not log or "saving\n" in (project.path / log).read_text()
    assert not (project.path / "next").exists()
    assert project.processes() == []


@pytest.mark.slow
def test_a_process_beside_the_trainer_lives_until_it_has_saved(project):
    script(project, "note('server', os.getpid()); until('end')", "server.py")
    alive = """assert Path("/proc", Path("server").read_text(), "cmdline").read_text()"""
    script(project, "until('server')" + SAVER.replace("    save(", f"    {alive}\n    save("))
    guard = project.start("exec", "bash", "-c", "python server.py & python train.py; :")
    project.wait_file("ready")
    guard.terminate()
    guard.wait()
    assert good_steps(project) == [7]
    assert project.processes() == []


TWO_FILES = f"""{SLOW_SAVE}
def save_both():
    slow_save("model.pt", 3, 0.5)
    note("between")
    time.sleep(1.5)
    slow_save("optimizer.pt", 3, 0.5)
    note("saved")
"""


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["guard dies", "the tracker is stuck"])
def test_a_stop_between_two_files_waits_even_beside_a_side_process(project, cause):
    script(project, "signal.signal(15, lambda *_: os._exit(0)); note('up'); until('end')", "s.py")
    body = "subprocess.Popen([sys.executable, 's.py']); until('up'); note('ready'); until('go')"
    guard = start(project, f"{TWO_FILES}\n{body}\nsave_both()\n{IDLE}")
    tracker = helper(project, "checkpoints")
    tracker.suspend()
    project.write("go")
    project.wait_file("between")
    guard.send_signal(signal.SIGKILL if cause == "guard dies" else signal.SIGTERM)
    wait_for(lambda: not job(project))
    assert (project.path / "saved").exists()


@pytest.mark.slow
def test_the_grace_does_not_run_out_between_two_files(project):
    handler = "signal.signal(signal.SIGTERM, lambda *_: (save_both(), os._exit(0)))"
    guard = start(project, f"{TWO_FILES}\n{handler}\n{IDLE}", "--grace", "1s")
    guard.terminate()
    assert guard.wait() == 0


@pytest.mark.slow
def test_the_grace_does_not_count_the_time_that_a_trainer_waits_for_a_core(project):
    core = min(os.sched_getaffinity(0))
    body = f"""
        def on_term(*_):
            os.sched_setaffinity(0, [{core}])
            os.nice(19)
            end_s = time.monotonic() + 3
            while time.monotonic() < end_s:
                pass
            os._exit(0)
        signal.signal(signal.SIGTERM, on_term)
        note("ready"); until("end")
        """
    guard = start(project, body, "--grace", "1s")
    spin = ["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]
    # Several, because niceness may count only within a session.
    hogs = [subprocess.Popen(spin, env=project.env, start_new_session=True) for _ in range(5)]
    guard.terminate()
    status = guard.wait()
    for hog in hogs:
        hog.kill()
        hog.wait()
    assert status == 0
