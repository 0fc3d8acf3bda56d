"""A snapshot of format 1, which every later release must resume. Never change the sample."""

import shutil
from pathlib import Path

import pytest

from support.loops import take_ticks

SAMPLE = Path(__file__).parent / "format_1"


@pytest.mark.trainers
def test_a_plain_loops_snapshot_resumes(forked, tmp_path):
    run = forked((SAMPLE / "train.py").read_text(), prelude="")
    (expected,) = run.bare()
    run.snapshot = shutil.copytree(SAMPLE / "snapshot", tmp_path / "snapshot")
    assert (run.attempt(), run.inexact_because) == (0, [])
    assert take_ticks(run.folder) == [expected[4:]]
