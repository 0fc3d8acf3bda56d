import random
import subprocess

import pytest

from guard.core.units import MIB

from support.trainers import good_steps, outcome, script, start, wait_warning


def test_piped_streams_stay_separate_and_exact(project):
    out, err = (random.Random(seed).randbytes(5 * MIB) for seed in (1, 2))
    (project.path / "out").write_bytes(out)
    (project.path / "err").write_bytes(err)
    result = project.guard("exec", "--quiet", "sh", "-c", "cat out & cat err >&2; wait", text=False)
    assert (result.stdout, result.stderr) == (out, err)
    assert (project.latest / "output.log").stat().st_size == 10 * MIB


def test_streams_that_go_to_one_place_keep_their_order(project):
    both = "for i in $(seq 300); do echo a$i; echo b$i >&2; done"
    result = project.guard("exec", "--quiet", "sh", "-c", both, stderr=subprocess.STDOUT)
    assert result.stdout == "".join(f"a{i}\nb{i}\n" for i in range(1, 301))


def test_the_log_keeps_the_newest_output_within_its_bound(project):
    printed = project.guard("exec", "--max-log", "1M", "seq", "1000000", text=False).stdout
    kept = b"".join((project.latest / name).read_bytes() for name in ("output.log.1", "output.log"))
    assert MIB // 2 <= len(kept) <= MIB
    assert printed.endswith(kept)
    assert printed.count(b"\n") == 1_000_000


def test_a_reader_that_leaves_costs_neither_the_run_nor_its_log(project):
    body = "note('ready'); until('go'); print('a'); until('end'); print('b')"
    guard = start(project, body, stdout=subprocess.PIPE)
    guard.stdout.close()
    project.write("go")
    wait_warning(project, "Broken pipe")
    project.write("end")
    assert guard.wait() == 0
    assert (project.latest / "output.log").read_text() == "a\nb\n"


@pytest.mark.slow
def test_a_reader_that_stops_reading_blocks_neither_a_limit_nor_the_save(project):
    script(
        project,
        """
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        while not asked:
            print("x" * 10_000)
        print("x" * 10_000_000)
        save("last.pt", step=1)
        """,
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with project.start("exec", "--timeout", "2s", "train.py", **pipes) as guard:
        assert guard.wait() == 124
    assert outcome(project) == ("stopped", "timeout")
    assert good_steps(project) == [1]


def test_a_slow_reader_gets_everything_but_does_not_delay_the_record(project):
    guard = project.start("exec", "head", "-c", "1000000", "/dev/zero", stdout=subprocess.PIPE)
    project.wait_state("completed")
    assert guard.communicate()[0] == bytes(1_000_000)


def test_guard_runs_with_its_standard_streams_closed(project):
    command = ["sh", "-c", "guard exec echo hello <&- >&- 2>&-"]
    subprocess.run(command, cwd=project.path, env=project.env, check=True)
    assert (project.latest / "output.log").read_text() == "hello\n"
