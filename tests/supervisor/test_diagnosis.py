import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.core.units import GIB, MIB
from guard.supervisor.diagnosis import diagnose, suggests_kill

NO_EVIDENCE = {"oom_killed": False, "shm_free_bytes": 8 * GIB, "gpu_lost": False}
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"
PEER_GONE = "RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4"
STEPS = "".join(f"step={step} loss=0.5\n" for step in range(30))
BAR = "".join(f"\r {n}%|█   | {n}/100 [00:01<00:09]" for n in range(30))
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
WORKER_GONE = "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly"


def traceback(error, prefix=""):
    text = f'Traceback (most recent call last):\n  File "t.py", line 3, in f\n    g()\n{error}\n'
    return textwrap.indent(text, prefix)


def torchrun_report(root_code):
    return (
        "E1225 12:00:00.1 9 api.py:1] failed\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "=====\nt.py FAILED\n-----\nFailures:\n[1]:\n  exitcode  : -9 (pid: 8)\n-----\n"
        + f"Root Cause (first observed failure):\n[0]:\n  exitcode  : {root_code} (pid: 7)\n====="
    )


def worker_killed(how):
    cause = traceback(f"RuntimeError: DataLoader worker (pid 7) is killed by signal: {how}. ")
    return cause + CAUSED + traceback(WORKER_GONE)


def why(returncode, tail, **evidence):
    return diagnose(returncode, tail, **NO_EVIDENCE | evidence)


def run(tmp_path, source, *launcher):
    (tmp_path / "t.py").write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, *launcher, "t.py"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return done.returncode, done.stdout.decode()


@pytest.mark.parametrize(
    ("source", "quoted"),
    [
        ("raise ValueError('bad shape\\nsee above')", "ValueError: bad shape"),
        ("assert False", "AssertionError"),
        ("def f(:", "SyntaxError: invalid syntax"),
        ("import struct; struct.pack('b')", "struct.error: pack expected 1 items"),
        ("class Diverged(Exception): ...\nraise Diverged('nan')", "Diverged: nan"),
        ("try: {}['a']\nexcept KeyError: raise OSError('then')", "OSError: then"),
        ("class A:\n def __del__(self): 1 / 0\na = A()\nraise OSError('own')", "OSError: own"),
        ("print(end='\\r 5%|# | 5/100', flush=True); [][0]", "IndexError: list index out of"),
    ],
)
def test_an_exception_is_quoted(tmp_path, source, quoted):
    reason = why(*run(tmp_path, source))
    assert reason.kind == "exit"
    assert reason.message.startswith(f"exited with status 1: {quoted}")


@pytest.mark.trainers
def test_a_ranks_exception_is_seen_through_the_real_torchrun(tmp_path):
    source = """
        import os, signal
        if os.environ["RANK"] == "1":
            raise ValueError("bad batch")
        signal.pause()
    """
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    ending = run(tmp_path, source, *launcher, "--master-port=0")
    assert why(*ending).message == "exited with status 1: ValueError: bad batch"
    assert not suggests_kill(*ending)


@pytest.mark.slow
def test_a_real_loader_workers_bus_error_is_put_down_to_shared_memory(tmp_path):
    source = """
        import os, signal
        from torch.utils.data import DataLoader
        def collate(batch):
            os.kill(os.getpid(), signal.SIGBUS)
        list(DataLoader([1], num_workers=1, collate_fn=collate))
    """
    reason = why(*run(tmp_path, source), shm_free_bytes=64 * MIB)
    assert reason.kind == "shm_full"
    assert "64 MiB free" in reason.message
    assert "--shm-size" in reason.advice


@pytest.mark.parametrize(
    ("returncode", "tail"),
    [
        (1, BAR + traceback(OOM).replace("\n", "\r\n")),
        (1, traceback("\x1b[1;35mRuntimeError\x1b[0m: \x1b[35mCUDA error: out of memory\x1b[0m")),
        (1, traceback(OOM.replace("CUDA", "HIP")) + "wandb: Synced\n" * 40),
        (1, traceback(OOM) + CAUSED + traceback("RuntimeError: the step failed")),
        (1, traceback("torch.distributed.DistBackendError: NCCL\nCuda failure 2 'out of memory'")),
        (1, f"│ ❱ 3 g()  │\n╰─────╯\n{OOM.removeprefix('torch.')}\n"),
        (3, STEPS + "CUDA out of memory. Tried to allocate 2.00 GiB.\n"),
        (1, traceback(OOM) + STEPS + torchrun_report(1)),
        (1, traceback(PEER_GONE, "[rank0]: ") + traceback(OOM, "[rank1]: ") + torchrun_report(1)),
        (1, traceback(OOM) + traceback("subprocess.CalledProcessError: Command 'x' returned 1.")),
        (-6, "terminate called after throwing\n  what():  CUDA error: out of memory\n"),
    ],
    ids=range(11),
)
def test_a_gpu_out_of_memory_is_recognised(returncode, tail):
    reason = why(returncode, tail)
    assert reason.kind == "cuda_oom"
    assert "batch size" in reason.advice


@pytest.mark.parametrize(
    ("returncode", "after", "message"),
    [
        (1, traceback("KeyError: 'lr'"), "exited with status 1: KeyError: 'lr'"),
        (1, STEPS, "exited with status 1"),
        (1, BAR, "exited with status 1"),
        (-9, "", "killed by SIGKILL"),
        (1, STEPS * 4 + torchrun_report(2), "exited with status 1"),
        (1, torchrun_report(-11), "a worker was killed by SIGSEGV"),
        (
            1,
            traceback("KeyError: 'lr'", "[rank1]: ") + torchrun_report(1),
            "exited with status 1: KeyError: 'lr'",
        ),
    ],
    ids=range(7),
)
def test_an_out_of_memory_error_that_was_survived_is_not_the_cause(returncode, after, message):
    assert why(returncode, traceback(OOM) + after).message == message


@pytest.mark.parametrize(
    ("returncode", "tail"),
    [
        (-9, ""),
        (137, ""),
        (1, worker_killed("Killed")),
        (1, torchrun_report(-9)),
        (1, traceback(PEER_GONE, "[rank0]: ") + torchrun_report(-9)),
        (
            1,
            traceback("subprocess.CalledProcessError: Command 'x' died with <Signals.SIGKILL: 9>."),
        ),
        (1, traceback("a.ProcessExitedException: process 0 terminated with signal SIGKILL")),
        (1, "train.sh: line 3:  4242 Killed                  python train.py\n"),
    ],
    ids=range(8),
)
def test_sigkill_is_the_kernels_only_with_evidence(returncode, tail):
    assert suggests_kill(returncode, tail)
    assert why(returncode, tail).kind in ("signal", "exit")
    assert why(returncode, tail, oom_killed=True).kind == "kernel_oom"


def test_other_deaths_suggest_no_kill():
    assert not suggests_kill(-15, "Killed 3 outliers\n")
    assert not suggests_kill(1, worker_killed("Segmentation fault"))
    assert not suggests_kill(1, worker_killed("Killed") + STEPS)


def test_a_bare_bus_error_is_shared_memory_only_where_that_is_small():
    assert why(-7, "", shm_free_bytes=64 * MIB).kind == "shm_full"
    assert why(135, "", shm_free_bytes=0).kind == "shm_full"
    assert why(-7, "").kind == why(-7, "", shm_free_bytes=None).kind == "signal"
    assert why(1, traceback("KeyError: 'lr'"), shm_free_bytes=0).kind == "exit"


def test_a_worker_that_was_refused_shared_memory_explains_the_loaders_timeout():
    refusal = "unable to allocate shared memory(shm) for file </torch_7_1_0>: No space left on d"
    tail = traceback(f"RuntimeError: {refusal}") + STEPS
    assert why(1, tail + traceback("RuntimeError: DataLoader timed out")).kind == "shm_full"
    assert why(1, tail + traceback("KeyError: 'lr'")).kind == "exit"


def test_a_lost_card_explains_whatever_error_followed():
    tail = traceback("torch.AcceleratorError: CUDA error: unspecified launch failure")
    assert why(1, tail).kind == "exit"
    assert why(1, tail, gpu_lost=True).kind == "gpu_lost"
    assert why(1, traceback("pynvml.NVMLError_GpuIsLost: GPU is lost")).kind == "gpu_lost"


@pytest.mark.parametrize(
    ("returncode", "kind", "message"),
    [
        (-11, "signal", "killed by SIGSEGV"),
        (-40, "signal", "killed by signal 40"),
        (143, "signal", "exited with status 143, which stands for SIGTERM"),
        (255, "exit", "exited with status 255"),
    ],
)
def test_a_silent_death_is_named_by_its_status(returncode, kind, message):
    reason = why(returncode, STEPS)
    assert (reason.kind, reason.message) == (kind, message)


def test_a_familiar_exception_gets_advice():
    assert "--python" in why(1, traceback("ModuleNotFoundError: No module named 'torch'")).advice
    assert why(1, traceback("KeyError: 'lr'")).advice is None


PIECES = [traceback(OOM), traceback("E: " + "x" * 900), torchrun_report(-9), CAUSED, "[rank0]: "]


@given(st.integers(-64, 255), st.lists(st.sampled_from(PIECES) | st.text()), st.integers(0, 99))
@pytest.mark.slow
def test_any_output_gives_one_short_line(returncode, pieces, cut):
    message = why(returncode, "".join(pieces)[cut:]).message
    assert len(message.splitlines()) == 1
    assert len(message) < 400
