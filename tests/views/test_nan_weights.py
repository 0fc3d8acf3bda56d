"""What each view says of a checkpoint with NaN weights, an epoch, or a guessed owner."""

import pytest

from guard.runs.nan_weights import newest_if_nan
from guard.runs.records import Checkpoint

from support.records import add_checkpoint, make_run, set_status

WHY = "NaN or infinity in 2 of its 2 weight tensors"


@pytest.fixture
def run(project):
    run = make_run(project)
    out = project.path / "out"
    add_checkpoint(run, out / "a.pt", b"a", epoch=1, finite=True, evidence="guess")
    add_checkpoint(run, out / "b.pt", b"b", step=200, epoch=2, finite=False, problem=WHY)
    return run


def test_status_names_the_nan_save_and_the_last_good_one(project, run):
    assert project.guard("status").stdout.splitlines()[-2:] == [
        "  Checkpoint  out/b.pt, step 200, epoch 2, 3 min ago, NaN weights",
        "  Last good   out/a.pt, epoch 1, 3 min ago, owner guessed",
    ]


def test_show_lists_epochs_and_says_why_a_save_is_not_good(project, run):
    lines = [" ".join(line.split()) for line in project.guard("show").stdout.splitlines()]
    assert "STEP EPOCH SIZE SHA-256 STATE PATH" in lines
    assert any(line.startswith("200 2 1 B") and "NaN weights" in line for line in lines)
    assert f"NaN b.pt: {WHY}" in lines


def test_ls_does_not_call_the_run_simply_completed(project, run):
    make_run(project, "other")
    assert [entry["nan_weights"] for entry in project.json("ls")] == [True, False]
    assert project.guard("ls").stdout.count("completed: NaN weights") == 1


def test_verify_and_which_say_that_a_matching_file_has_nan_weights(project, run):
    assert project.guard("verify").stdout.startswith("NaN  out/b.pt (unchanged, but")
    assert project.guard("which", "out/b.pt").stdout.rstrip().endswith("NaN weights")
    assert project.guard("which", "out/a.pt").stdout.rstrip().endswith("owner guessed")


@pytest.mark.parametrize(
    ("later", "is_still_nan"),
    [
        ({"finite": True}, False),
        ({"finite": None}, True),
        ({"finite": True, "role": "weights"}, True),
        ({"finite": True, "owner": "unknown"}, True),
        ({"finite": True, "evidence": "guess"}, True),
    ],
)
def test_only_a_finite_save_of_the_runs_own_shows_that_it_recovered(later, is_still_nan):
    common = {"path": "a.pt", "state": "intact", "role": "resume", "written_at": ""}
    saves = [Checkpoint(number=1, finite=False, **common), Checkpoint(number=2, **common | later)]
    assert newest_if_nan(saves) is (saves[0] if is_still_nan else None)


def test_top_does_not_call_a_nan_save_simply_saved(project):
    run = make_run(project, state="running")
    run.lock_file.touch()
    set_status(run, checkpoint=add_checkpoint(run, project.path / "a.pt", finite=False))
    assert "saved NaN weights" in project.guard("top").stdout
