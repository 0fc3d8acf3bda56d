import math
import re
import signal
import subprocess
import sys
import termios

import pytest
from rich.cells import cell_len

from guard.core import jsonio
from guard.core.units import GIB
from guard.daemon.queue import Queue, QueueEntry
from guard.runs.records import Gpu, Limits, Peaks, Reason, Status
from guard.runs.state import state_folder
from guard.views import top_frame

from support.nvml import Cards
from support.records import ago, make_run, set_status, update
from support.screen import spawn

HOSTILE = "[red]\x1b]0;x\x07模型"


def live_run(project, name="train", **status):
    limits = Limits(max_ram_bytes=8 * GIB, gpu_pause_temp_c=80.0)
    run = make_run(project, state="running", limits=limits)
    update(run, name=name)
    run.lock_file.touch()
    set_status(run, **{"ram_bytes": 2 * GIB, "metrics": {"step": 7, "loss": 0.5}} | status)
    return run


def enqueue(project, monkeypatch, names):
    monkeypatch.setenv("XDG_STATE_HOME", project.env["XDG_STATE_HOME"])
    with (queue := Queue(state_folder())).locked():
        for position, name in enumerate(names):
            fields = {"run_id": f"job__{position}", "runs_dir": "/nowhere", "command": []}
            queue.save(
                QueueEntry(name=name, submitted_at=ago(70), position=position, gpus=1, **fields)
            )


def next_frame(child, rows):
    """The next one of that height."""
    child.expect(
        rf"\x1b\[H((?:\x1b\[2K[^\n]*\n){{{rows - 1}}}\x1b\[2K(?:(?!\x1b\[H)[^\n])*)\x1b\[H"
    )
    return re.sub(r"\x1b\[\d+[mK]|\r", "", child.match[1]).split("\n")


def test_a_pipe_gets_one_plain_frame_with_no_daemon_gpu_or_run(project):
    shown = project.guard("top").stdout
    assert "no daemon" in shown and "None is live" in shown and "\x1b" not in shown
    assert not project.runs_dir.exists()


def test_a_frame_has_cards_runs_and_queue_and_names_stay_text(project, tmp_path, monkeypatch):
    cards = Cards(project, tmp_path)
    cards.set(0, temperature=71, power_w=315)
    gpu = Gpu(uuid=cards.uuids[0], vram_bytes=6 * GIB, vram_total_bytes=24 * GIB)
    reason = Reason("gpu_temp", "GPU 0 is hot")
    run = live_run(project, HOSTILE, gpus=[gpu], state="paused", reason=reason)
    with run.history_file.open("wb") as history:
        history.truncate(1 << 40)  # only a reader of the tail gets through this
    peak = Peaks(ram_bytes=8 * GIB)
    earlier = Status(run_id=run.id, attempt=1, state="running", time=ago(100), peaks=peak)
    jsonio.append_line(run.history_file, earlier)
    make_run(project, "yesterday", "failed", reason=Reason("exit", "exited with status 3"))
    enqueue(project, monkeypatch, ["next\x1b[2J"])
    shown = project.guard("top").stdout
    run.history_file.unlink()
    assert "\x1b" not in shown and r"[red]\x1b]0;x\x07模型" in shown and r"next\x1b[2J" in shown
    for fact in (
        "71/80 °C",
        "315 W",
        "paused",
        "GPU 0 is hot",
        "6.0/24 GiB",
        "loss=0.5",
        "status 3",
    ):
        assert fact in shown
    assert re.search(r"RAM +·+█·+▂·? 2.0/8 GiB", shown)


def test_a_crowded_machine_fits_the_terminal_as_it_is_resized(project, tmp_path, monkeypatch):
    Cards(project, tmp_path, count=4)
    for number in range(6):
        live_run(project, f"run{number}-" + "模型" * 30, reason=Reason("user", "long " * 40))
    enqueue(project, monkeypatch, [f"job{number}" for number in range(30)])
    with spawn(project, "top") as child:
        for rows, columns in ((24, 80), (60, 140), (5, 20)):
            child.setwinsize(rows, columns)
            lines = next_frame(child, rows)
            assert max(map(cell_len, lines)) <= columns
            for fact in ("GPU 3", "run5", "job0", "more") * (rows > 5):
                assert fact in "\n".join(lines)
        child.send("q")
        assert child.read().endswith("\x1b[?25h\x1b[?1049l")
        assert child.wait() == 0


def test_a_signal_leaves_the_terminal_as_it_was(project):
    with spawn(project, "top") as child:
        child.expect("q quits")
        assert not termios.tcgetattr(child.child_fd)[3] & termios.ECHO
        child.kill(signal.SIGTERM)
        child.expect_exact("\x1b[?1049l")
        child.wait()
        assert termios.tcgetattr(child.child_fd)[3] & termios.ECHO
        assert child.signalstatus == signal.SIGTERM


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (top_frame.gauge([math.nan, 0, 50, 99, 100, 300], 0, 100), "·▁▄▇██"),
        (top_frame.gauge([0, 0], 0, None), "▁▁"),
        (top_frame.curve([1e308, -1e308, math.nan], 4), "·█▁!"),
        (top_frame.curve([4, 4, 1, 1], 2), "█▁"),
        (top_frame.curve([], 2), "··"),
    ],
)
def test_a_bar_is_full_only_at_the_limit_and_unknown_is_not_zero(cells, expected):
    assert "".join(cell.text for cell in cells) == expected


def test_jobs_show_their_params_and_an_unguarded_one_its_script(project, tmp_path):
    cards = Cards(project, tmp_path)
    script = project.write("deep/finetune.py", "input()")
    command = [sys.executable, "-u", script, "--token", "hunter2"]
    run = make_run(project, "lr-search,lr=1e-3", params={"lr": "1e-3"})
    with subprocess.Popen(command, stdin=subprocess.PIPE) as job:
        cards.set(0, processes={job.pid: GIB})
        shown = project.guard("top").stdout
        job.kill()
    assert f"finetune.py (pid {job.pid})" in shown and "hunter2" not in shown
    assert f"lr-search  lr=1e-3  {run.read_manifest().state}" in shown
