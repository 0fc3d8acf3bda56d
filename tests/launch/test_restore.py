import pytest
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.progress import no_progress
from guard.launch.restore import materialized, restore
from guard.launch.resume_point import resume_points
from guard.launch.selection import UnavailableError, select
from guard.metrics.history import Point, rewrite
from guard.store import Store

from support.records import add_checkpoint, make_run, update


@pytest.fixture
def run(project):
    run = make_run(project, "a@b")
    for step in (10, 20, 30):
        add_checkpoint(run, project.path / f"{step}.pt", b"at %d" % step, step=step)
    return run


def step_of(run, pick):
    return select(run.runs_dir, f"a@b{pick}")[1].step


def log(run, **series):
    points = (
        Point(step=step, values={name: value}, time_s=0, source="logged")
        for name, values in series.items()
        for step, value in values.items()
    )
    rewrite(run, points)


def test_the_last_is_never_torn_nor_mere_weights_nor_of_unknown_owner(project, run):
    add_checkpoint(run, project.path / "40.pt", step=40, role="weights")
    add_checkpoint(run, project.path / "50.pt", step=50, owner="unknown")
    add_checkpoint(run, project.path / "60.pt", step=60, state="torn", problem="it ends early")
    assert [step_of(run, pick) for pick in ("", "@LAST", "@40", "@50")] == [30, 30, 40, 50]
    assert [point.step for point in resume_points(run)] == [30, 20, 10]
    with pytest.raises(GuardError, match=r"was torn: it ends early.*10, 20, 30, 40, 50"):
        step_of(run, "@60")
    with pytest.raises(GuardError, match="write a step, last, best or snapshot"):
        step_of(run, "@newest")


def test_one_of_unknown_owner_is_not_resumed_from_nor_started_over(project):
    run = make_run(project)
    add_checkpoint(run, project.path / "1.pt", step=1, owner="unknown")
    with pytest.raises(GuardError, match=f"ask for it as {run.id}@1"):
        resume_points(run)


def test_a_run_whose_good_checkpoints_are_gone_is_not_started_over(project):
    run = make_run(project)
    add_checkpoint(run, project.path / "1.pt", state="torn")
    assert resume_points(run) == []
    add_checkpoint(run, project.path / "2.pt")
    (project.path / "2.pt").unlink()
    with pytest.raises(GuardError, match="no good checkpoint"):
        resume_points(run)


def test_going_back_to_an_earlier_step_leaves_the_later_ones_behind(run):
    [first] = run.read_manifest().attempts
    update(run, attempts=[first, replace(first, number=2, resumed_from=1)])
    assert (step_of(run, "@last"), step_of(run, "@30")) == (10, 30)


def test_the_best_goes_by_validation_loss_or_else_by_loss(run):
    with pytest.raises(GuardError, match="logged no loss"):
        step_of(run, "@best")
    loss = {10: 3.0, 20: 2.0, 30: 1.0}
    log(run, loss=loss)
    assert step_of(run, "@best") == 30
    log(run, loss=loss, test_loss={10: 0.1}, val_loss={10: float("nan"), 18: 0.5, 35: 0.1})
    assert step_of(run, "@best") == 20


def test_the_recorded_bytes_come_from_the_file_or_else_the_store(project, run):
    checkpoint, home = select(run.runs_dir, "@20")[1], project.path / "20.pt"
    with materialized(run, checkpoint) as path:
        assert path == home
    home.write_bytes(b"other")
    with pytest.raises(UnavailableError, match="has changed"), materialized(run, checkpoint):
        pass
    home.write_bytes(b"at 20")
    Store(run.runs_dir).store_checkpoint(run, checkpoint, "kept")
    home.write_bytes(b"other")
    with materialized(run, checkpoint) as path:
        assert path.read_bytes() == b"at 20"
    assert not path.exists()
    assert home.read_bytes() == b"other"

    draft = project.write(".guard-99999999-7f-d9e4a77b.tmp", "left by a guard that was killed")
    assert "set-aside/20.pt" in "".join(restore(run, checkpoint, no_progress))
    assert (home.read_bytes(), (run.path / "set-aside/20.pt").read_bytes()) == (b"at 20", b"other")
    assert not draft.exists()
