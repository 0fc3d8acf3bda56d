import pytest
from msgspec.structs import replace

from guard.checkpoints.started_over import examine
from guard.core import jsonio
from guard.metrics.history import Point, to_record

from support.records import add_checkpoint, make_run
from support.resumable import RESUME_ARGS
from support.trainers import script

FALLING = [(step, 1 / step) for step in range(1, 21)]
FLAT = [(step, 0.5) for step in range(1, 21)]
EACH_EPOCH = [(step % 10, 1 / (step + 1)) for step in range(20)]
NEXT_FOLD = [(step, 1.1 / step) for step in range(1, 11)]
LOW_FROM_1 = [(step, 0.05) for step in range(1, 6)]


@pytest.mark.parametrize(
    ("before", "after", "saved", "is_unread", "verdict"),
    [
        (FALLING, FALLING[:10], None, True, "proven"),
        (FALLING, FALLING[:10], 10, False, "proven"),
        (EACH_EPOCH, EACH_EPOCH[:10], None, True, "proven"),
        (FLAT, FLAT[:10], None, True, "proven"),
        ([], [], 10, True, "proven"),
        ([(None, loss) for _, loss in FALLING], [(None, 1), (None, 0.5)] * 5, None, True, "proven"),
        (FALLING, NEXT_FOLD, 10, False, "likely"),
        (FALLING, FALLING, None, False, "likely"),  # it prints its history, and has yet to go on
        (FALLING * 2, FALLING[:10], 10, False, "likely"),  # every stage logs the same
        (FALLING, FALLING[:5], None, True, "unknown"),  # trial steps, before it loads
        (FLAT, FLAT[:4], None, False, "unknown"),
        ([], [], 10, False, "unknown"),
        (FALLING, [*FALLING, (21, 0.04)], None, False, "unknown"),  # it prints its history
        (FALLING, LOW_FROM_1, 5, True, "resumed"),  # each attempt counts from 1
        (EACH_EPOCH, LOW_FROM_1, None, False, "resumed"),
        ([(step, 0.5) for step, _ in EACH_EPOCH], [(0, 0.5)] * 3, None, True, "resumed"),
        (FALLING, [(20, 0.05), (21, 0.05), (22, 0.05)], 20, False, "resumed"),
        ([], [], 30, False, "resumed"),
    ],
)
def test_what_the_signs_show(project, before, after, saved, is_unread, verdict):
    run = make_run(project)
    start = add_checkpoint(run, project.path / "a.pt", step=20)
    if saved:
        add_checkpoint(run, project.path / "b.pt", b"new", step=saved, attempt=2)
    for attempt, logged in enumerate([before, after], 1):
        for step, loss in logged:
            point = Point(step=step, values={"loss": loss}, time_s=0, source="output")
            jsonio.append_line(run.metrics_file, to_record(replace(point, attempt=attempt)))
    manifest = run.read_manifest()
    second = replace(manifest.attempts[0], number=2, started_at="2100-01-01T00:00:00.000Z")
    finding = examine(run, replace(manifest, attempts=[second]), start, is_unread)
    verdicts = {"proven": finding.is_proven, "likely": finding.is_likely, "unknown": finding.signs}
    assert verdict == next(filter(verdicts.get, verdicts), "resumed")


def test_a_copy_of_an_early_save_is_no_proof(project):
    run = make_run(project)
    add_checkpoint(run, project.path / "best.pt", b"best", step=10)
    start = add_checkpoint(run, project.path / "last.pt", step=20)
    add_checkpoint(run, project.path / "final.pt", b"best", step=10, attempt=2)
    manifest = run.read_manifest()
    second = replace(manifest.attempts[0], number=2, started_at="2100-01-01T00:00:00.000Z")
    assert not examine(run, replace(manifest, attempts=[second]), start, False).is_likely


LOADS_ANOTHER = """
if is_resumed := len(sys.argv) > 1:
    Path("step-4.pt").read_bytes()
for step in range(1, 9):
    print(f"step={step} loss=0.5")
    if step % 4 == 0 and not is_resumed:
        save(f"step-{step}.pt", step=step)
sys.exit(not is_resumed)
"""


@pytest.mark.slow
def test_a_script_that_loads_another_of_its_saves_and_counts_from_1_is_left_alone(project):
    project.guard("exec", *RESUME_ARGS, script(project, LOADS_ANOTHER), expect=1)
    project.guard("resume")
    assert project.manifest()["state"] == "completed"


DEAF = """
is_resumed = len(sys.argv) > 1
for step in range(1, 9):
    print(f"step={step} loss={1 / step:.3f}")
save("last.pt", step=8, seed=is_resumed)
while is_resumed and os.path.exists("hold"):
    time.sleep(0.02)
sys.exit(not is_resumed)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_quick", [False, True])
def test_a_script_that_starts_over_is_stopped_and_its_checkpoint_stays_the_last(project, is_quick):
    project.guard("exec", *RESUME_ARGS, script(project, DEAF), expect=1)
    first = (project.path / "last.pt").read_bytes()
    if not is_quick:
        project.write("hold")
    said = project.guard("resume", "--restart", 2, expect=124).stderr
    assert "started again" in said and "guard resume" not in said
    assert "Last good checkpoint: last.pt (in the store)" in said
    [_, attempt] = project.manifest()["attempts"]
    assert (attempt["resumed_from"], attempt["ignored_checkpoint"]) == (None, 1)
    project.guard("store", "checkout", "train", "--to", "back.pt")
    assert (
        (project.path / "back.pt").read_bytes() == first != (project.path / "last.pt").read_bytes()
    )

    if is_quick:
        said = project.guard("resume").stderr  # asked twice, guard only warns
        assert "started again" in said or "cannot tell whether the script used" in said
        assert project.manifest()["checkpoints"][0]["stored"]


def test_points_that_a_fresh_start_has_superseded_are_still_compared_with_it(project):
    run = make_run(project)
    start = add_checkpoint(run, project.path / "a.pt", step=20)
    for attempt in (1, 2):
        for step, loss in FALLING[: 20 // attempt]:
            point = Point(step=step, values={"loss": loss}, time_s=0, source="output")
            point = replace(point, attempt=attempt, superseded=attempt == 1)
            jsonio.append_line(run.metrics_file, to_record(point))
    manifest = run.read_manifest()
    second = replace(manifest.attempts[0], number=2, started_at="2100-01-01T00:00:00.000Z")
    assert examine(run, replace(manifest, attempts=[second]), start, True).is_proven
