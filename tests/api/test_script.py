import os
import random
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import guard
from guard.api.stopping import _Agreement
from guard.checkpoints.names import is_part_of_a_save
from guard.watch.open_files import being_written

from support.project import ROOT

LOOP = """
    import guard, pathlib, time
    while not guard.should_stop():
        pathlib.Path("ready").touch()
        time.sleep(0.01)
    guard.save(b"state", "last.bin")
"""


def python(project, code, *options, **variables):
    command = [sys.executable, *options, str(project.write("script.py", code))]
    done = subprocess.run(
        command, cwd=project.path, env=project.env | variables, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def test_importing_guard_imports_nothing_else(project):
    code = "import sys; had = set(sys.modules); import guard; print(set(sys.modules) - had)"
    assert python(project, code, "-S", PYTHONPATH=str(ROOT / "src"))[1] == "{'guard'}\n"


def test_the_functions_for_a_training_loop_need_only_the_standard_library(project):
    code = """
        import guard
        guard.seed_everything(1), guard.log(loss=1), guard.checkpoint(), guard.should_stop()
        print(guard.save(b"", "a.bin").name)
    """
    assert python(project, code, "-S", PYTHONPATH=str(ROOT / "src")) == (0, "a.bin\n", "")


def test_every_public_name_is_typed_and_documented():
    stub, page = (ROOT / "src/guard/__init__.pyi").read_text(), (ROOT / "docs/api.md").read_text()
    for name in guard.__all__:
        assert f"from {getattr(guard, name).__module__} import {name} as {name}" in stub
        assert f"guard.{name}" in page
    assert stub.count(" as ") == len(guard.__all__)


def test_outside_guard_it_leaves_no_trace_and_sigterm_still_kills(project):
    code = """
        import guard, signal
        guard.log(step=1, loss=0.5)
        print(guard.checkpoint(), guard.should_stop(), flush=True)
        signal.raise_signal(signal.SIGTERM)
    """
    assert python(project, code) == (-signal.SIGTERM, "None False\n", "")
    assert os.listdir(project.path) == ["script.py"]


def test_logged_values_reach_the_record_and_a_bad_one_costs_a_warning(project):
    project.write(
        "train.py",
        """
        import guard
        guard.log(step=1, loss=0.5, note="text")
        guard.log({"val": {"acc": 0.75}}, step=2, loss=float("nan"), note=[1, 2])
        assert guard.checkpoint() is None
        """,
    )
    assert project.guard("exec", "train.py").stderr.count("note is not one number") == 1
    expected = {"step": 2, "loss": "NaN", "val/acc": 0.75}
    assert project.record("metrics.json") == project.manifest()["metrics"] == expected
    assert [line["loss"] for line in project.record("metrics.jsonl")] == [0.5, "NaN"]
    assert (project.latest / ".self-resuming").read_bytes() == b""


def test_a_metrics_file_that_cannot_be_written_does_not_end_the_script(project):
    code = "import guard; guard.log(loss=1); guard.log(loss=2); print(guard.checkpoint())"
    variables = {"GUARD_METRICS_FILE": "/dev/full", "GUARD_CHECKPOINT": "/a/b.pt"}
    status, out, err = python(project, code, **variables)
    assert (status, out, err.count("No space left")) == (0, "/a/b.pt\n", 1)


@pytest.mark.parametrize("options", [[], ["--stop-signal", "USR1"]])
def test_a_script_with_no_handler_saves_when_it_is_stopped(project, options):
    project.write("train.py", LOOP)
    process = project.start("exec", *options, "train.py")
    project.wait_file("ready")
    project.guard("stop")
    process.wait()
    manifest = project.manifest()
    assert (manifest["state"], manifest["attempts"][0]["child_exit_code"]) == ("interrupted", 0)
    assert [c["path"] for c in manifest["checkpoints"]] == ["output/last.bin"]


def test_a_script_that_never_asks_dies_of_sigterm(project):
    code = """
        import signal
        from guard import log, should_stop
        signal.raise_signal(signal.SIGTERM)
    """
    assert python(project, code, GUARD_RUN_DIR=".")[0] == -signal.SIGTERM


def test_the_scripts_own_handler_still_runs_and_its_workers_can_be_terminated(project):
    code = """
        import guard, multiprocessing, signal, time
        guard.should_stop()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        worker.start(), worker.terminate(), worker.join()
        print(worker.exitcode)
        earlier = signal.signal(signal.SIGTERM, lambda *a: (print("mine"), earlier(*a)))
        print(guard.should_stop())
        signal.raise_signal(signal.SIGTERM)
        print(guard.should_stop())
    """
    assert python(project, code, GUARD_RUN_DIR=".") == (0, "-15\nFalse\nmine\nTrue\n", "")


@pytest.mark.trainers
def test_ranks_stop_at_one_step_though_one_is_signalled_and_only_the_first_writes(project):
    project.write(
        "train.py",
        """
        import guard, itertools, signal, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        for step in itertools.count():
            loss = torch.tensor(float(rank))
            guard.log(step=step, loss=loss)
            dist.all_reduce(loss)
            if (rank, step) == (1, 5):
                signal.raise_signal(signal.SIGTERM)
            if guard.should_stop():
                break
        guard.save({"rank": torch.tensor(rank), "step": step}, "last.pt")
        (guard.output_dir() / f"rank{rank}.txt").write_text(str(step))
        dist.destroy_process_group()
        """,
    )
    launcher = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    project.guard("exec", *launcher, "--rdzv-endpoint=127.0.0.1:0", "train.py")
    import torch

    output = project.latest / "output"
    (step,) = {int((output / f"rank{rank}.txt").read_text()) for rank in (0, 1)}
    assert step in (5, 6)
    assert torch.load(output / "last.pt") == {"rank": 0, "step": step}
    lines = project.record("metrics.jsonl")
    assert [(line["step"], line["loss"]) for line in lines] == [(n, 0) for n in range(step + 1)]
    assert len(project.json("ls")) == 1


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=40), st.integers(0, 40))
@pytest.mark.slow
def test_in_any_order_of_calls_each_ranks_nth_answer_is_the_same(calls, signalled_at):
    from torch.distributed import HashStore

    store, ranks, answers = HashStore(), [_Agreement() for _ in range(3)], [[], [], []]
    for index, (rank, requested) in enumerate(calls):
        answers[rank].append(ranks[rank].answer(store, requested and index >= signalled_at))
    longest = max(answers, key=len)
    assert all(own == longest[: len(own)] for own in answers)
    assert any(ranks[0].answer(store, requested=True) for _ in range(len(longest) + 1))


def test_a_save_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    import torch

    path = guard.save({"w": torch.ones(2)}, tmp_path / "deep/ckpt.pt")
    with pytest.raises(Exception, match="lambda"):
        guard.save({"w": torch.zeros(2), "f": lambda: 0}, path)
    assert torch.load(path)["w"].tolist() == [1, 1]
    assert os.listdir(path.parent) == ["ckpt.pt"]


def test_a_stop_can_tell_that_a_save_is_under_way(tmp_path):
    seen = {}

    class Slow:
        def __reduce__(self):
            seen.update(being_written([os.getpid()], lambda path: is_part_of_a_save(path, [])))
            return int, ()

    guard.save(Slow(), tmp_path / "ckpt.pt")
    assert [path for path in seen if path.startswith(f"{tmp_path}/.ckpt.pt")]


def test_one_seed_repeats_python_numpy_and_torch():
    import numpy
    import torch

    def draws(seed):
        guard.seed_everything(seed)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    assert draws(7) == draws(7)
    assert not set(draws(7)) & set(draws(8))
    with pytest.raises(guard.GuardError, match="from 0 to"):
        guard.seed_everything(-1)


@pytest.mark.slow
def test_a_value_with_no_name_costs_a_warning_and_the_first_seed_counts_in_a_comparison(project):
    project.write("torch.py", "def manual_seed(seed): pass")
    body = """
        import guard, os
        guard.seed_everything(int(os.environ["CHOSEN"]))
        guard.seed_everything(0)
        guard.log(0.5, loss=0.25)
    """
    script = project.write("train.py", body)
    for seed in "12":
        done = project.guard(
            "exec", "--name", f"s{seed}", script, env=project.env | {"CHOSEN": seed}
        )
        assert project.manifest()["seed"] == int(seed)
        assert "no name is not logged" in done.stderr
    [found] = project.json("verify", "s1", "s2", expect=1)["comparisons"]
    assert found["verdict"] == "identical_metrics"
    assert found["inputs"] == [{"field": "seed", "a": 1, "b": 2, "counts": True}]
