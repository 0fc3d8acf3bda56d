import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.machine.calibrate import accumulation, largest_fitting
from guard.machine.trial import ran_out_of_memory
from guard.runs.records import Reason


def search(sizes, fits, first=8, repeats=2):
    tried = []

    def survives(size):
        tried.append(size)
        return fits(size, tried.count(size))

    return largest_fitting(sizes, survives, first=first, repeats=repeats), tried


def test_sizes_double_and_are_then_bisected_and_only_the_answer_is_repeated():
    found, tried = search(range(1, 1000), lambda size, _: size <= 44)
    assert (found, tried) == (44, [8, 16, 32, 64, 48, 40, 44, 46, 45, 44])


def test_a_size_that_fails_its_repeat_gives_way_to_the_next():
    assert search([8, 16, 32], lambda size, nth: size < 32 or nth < 3, repeats=3)[0] == 16


@given(st.sets(st.integers(1, 300), min_size=1), st.integers(0, 310), st.integers(1, 3))
def test_the_answer_is_the_largest_candidate_that_fits(candidates, limit, repeats):
    found, tried = search(sorted(candidates), lambda size, _: size <= limit, 1, repeats)
    assert found == max((size for size in candidates if size <= limit), default=None)
    assert found is None or tried.count(found) == repeats


@pytest.mark.parametrize(
    ("effective", "fitting", "expected"),
    [
        (512, range(1, 45), (32, 16)),
        (96, range(1, 97), (96, 1)),
        (101, range(1, 45), (34, 3)),
        (100, [8, 16, 32], (32, 4)),
        (96, [8, 24, 40], (24, 4)),
    ],
)
def test_accumulation_is_exact_unless_that_halves_the_batch(effective, fitting, expected):
    assert accumulation(effective, fitting) == expected


@pytest.mark.parametrize(
    ("kind", "message", "expected"),
    [
        ("kernel_oom", "", True),
        ("exit", "exited with status 1: MemoryError", True),
        ("exit", "exited with status 1: numpy._core._exceptions._ArrayMemoryError: Unable", True),
        ("exit", "exited with status 1: RuntimeError: [enforce] DefaultCPUAllocator: can't", True),
        ("exit", "exited with status 1: NameError: name 'OutOfMemoryError' is not defined", False),
        ("signal", "killed by SIGKILL", False),
        ("gpu_temp", "", False),
    ],
)
def test_only_running_out_of_memory_is_too_large(kind, message, expected):
    assert ran_out_of_memory(Reason(kind, message)) is expected
