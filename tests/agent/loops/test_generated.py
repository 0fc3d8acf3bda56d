"""A generated script, stopped at seeded moments, is never called exact unless it is.

To count how they ended, run `pytest -m soak tests/agent/loops/test_generated.py -rP`.
"""

import random

import pytest

from guard.agent.protocol import REFUSED_STATUS

from support.loop_generator import generate
from support.loops import take_ticks

SEEDS = [pytest.param(n, marks=pytest.mark.trainers) for n in range(12)]
SEEDS += [pytest.param(n, marks=pytest.mark.soak) for n in range(12, 500)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resume_that_is_called_exact_is(forked, seed):
    script, rng = generate(seed), random.Random(seed)
    run = forked(script)
    expected = run.bare()
    stops = sorted(rng.sample(range(2, len(expected[0]) - 1), 2))
    status = None
    for tick in (*stops, None):
        if status is None:
            status = run.attempt(stop_at=tick, patience_s=rng.choice([0, 30, 30]))

    assert status in (0, REFUSED_STATUS), script
    if status == REFUSED_STATUS:
        outcome = f"refused: {run.said('refused', 'why')[0]}"
    elif run.snapshot is None:
        problems = filter(None, run.said("trainer", "problem") + run.said("answer", "problem"))
        outcome = next((f"not saved: {problem}" for problem in problems), "ended first")
    else:
        outcome = f"inexact: {run.inexact_because[0]}" if run.inexact_because else "exact"
    print(f"outcome: {outcome}")
    if outcome in ("exact", "ended first"):
        assert take_ticks(run.folder) == expected, script
    else:
        assert "= zlib." in script or "prefetched(x" in script, f"{outcome}\n{script}"
