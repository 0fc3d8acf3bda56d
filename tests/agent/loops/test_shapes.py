"""Loops of many shapes are stopped twice, and must do just what they do without the agent."""

import random

import pytest

from support.loop_shapes import SHAPES
from support.loops import take_ticks


def assert_resumes_exactly(run, expected, stops, patience_s=30):
    for tick in stops:
        assert run.attempt(stop_at=tick, patience_s=patience_s) is None, run.said(
            "answer", "problem"
        )
    assert run.attempt() == 0, run.said("refused", "why")
    assert (take_ticks(run.folder), run.inexact_because) == (expected, [])


@pytest.mark.trainers
@pytest.mark.parametrize("name", SHAPES)
def test_a_loop_that_is_stopped_twice_ends_the_same(forked, name):
    run = forked(SHAPES[name])
    expected = run.bare()
    first = random.Random(name).randint(3, 5)
    assert_resumes_exactly(run, expected, [first, first + 2])


@pytest.mark.trainers
@pytest.mark.parametrize(
    "tick", [3, 4, 5, 6], ids=["last batch", "evaluation 1", "evaluation 2", "evaluation 3"]
)
@pytest.mark.parametrize("patience_s", [0, 30], ids=["at once", "at the next step"])
def test_a_stop_at_an_epochs_end_or_in_evaluation_loses_nothing(forked, tick, patience_s):
    run = forked(SHAPES["evaluation and the best weights"])
    assert_resumes_exactly(run, run.bare(), [tick], patience_s)


@pytest.mark.soak
@pytest.mark.parametrize("patience_s", [0, 30])
@pytest.mark.parametrize("name", SHAPES)
def test_a_loop_may_be_stopped_at_every_turn(forked, name, patience_s):
    run = forked(SHAPES[name])
    expected = run.bare()
    while (status := run.attempt(stop_at=0, patience_s=patience_s)) is None:
        pass
    assert (status, take_ticks(run.folder), run.inexact_because) == (0, expected, [])
