"""RUN@best and RUN@N, over records that are written directly."""

import math

import pytest
from msgspec.structs import replace

from guard.core import clock
from guard.core.errors import GuardError
from guard.launch.fetch import checkpoint_to_pull
from guard.launch.selection import select
from guard.metrics.history import Point, rewrite
from guard.runs.checkpoints import recorded_checkpoints
from guard.store import Store

from support.records import add_checkpoint, make_run, update

LOSSES = [0.9, 0.7, 0.3, 0.6, 0.8]
START_S = 1_700_000_000


class Training:
    """A run's records. Times are seconds from its start, and an epoch takes 100."""

    def __init__(self, project):
        self.project, self.run, self.points, self.said = project, make_run(project), [], []

    def log(self, at_s, step=None, source="output", attempt=1, superseded=False, **values):
        point = Point(step=step, values=values, time_s=START_S + at_s, source=source)
        self.points.append(replace(point, attempt=attempt, superseded=superseded))

    def save(self, at_s, name, **fields):
        path, written_at = self.project.path / name, clock.stamp(START_S + at_s)
        return add_checkpoint(
            self.run, path, f"{name} {at_s}".encode(), written_at=written_at, **fields
        )

    def pick(self, word="best"):
        rewrite(self.run, self.points)
        return select(self.run.runs_dir, f"@{word}", self.said.append)[1]


@pytest.fixture
def training(project):
    return Training(project)


def nothing(epoch):
    return {}


@pytest.mark.parametrize("saved_after_s", [1, -1, -20])
@pytest.mark.parametrize("source", ["output", "csv"])
@pytest.mark.parametrize(
    ("logged", "saved"),
    [
        (lambda e: {"step": 40 * e + 40}, lambda e: {"step": 40 * e + 40}),
        (lambda e: {"step": 40 * e + 39}, lambda e: {"step": 40 * e + 40}),
        (lambda e: {"step": 40 * e + 40}, lambda e: {"step": 40 * e + 39}),
        (lambda e: {"epoch": e}, lambda e: {"epoch": e}),
        (lambda e: {"epoch": e + 1}, lambda e: {"epoch": e}),
        (lambda e: {"epoch": e}, lambda e: {"epoch": e + 1}),
        (lambda e: {"step": 40, "epoch": e}, lambda e: {"step": 40, "epoch": e}),
        (lambda e: {"step": e}, lambda e: {"step": 40 * e + 40}),  # epochs, under another name
        (lambda e: {"step": 40 * e + 40}, lambda e: {"step": e}),
        (lambda e: {"epoch": e}, lambda e: {"step": 40}),
        (lambda e: {"step": 40}, lambda e: {"step": 40 * e + 40}),
        (nothing, nothing),
    ],
)
def test_the_best_value_finds_its_save_however_the_two_count(
    training, logged, saved, source, saved_after_s
):
    saves = []
    for epoch, loss in enumerate(LOSSES):
        # A table that is written only at exit says nothing about time.
        at_s = 100 * epoch if source == "output" else 500
        training.log(at_s, source=source, val_loss=loss, **logged(epoch))
        saves.append(training.save(100 * epoch + saved_after_s, f"{7**epoch}.pt", **saved(epoch)))
    assert training.pick() == saves[2]


@pytest.mark.parametrize(("epochs", "best"), [((0, 1, 2), 2), ((1, 3), 3), ((0, 2, 4), 2)])
@pytest.mark.parametrize("counted", [True, False])
def test_a_script_that_saves_after_some_epochs_only(training, epochs, best, counted):
    for epoch, loss in enumerate(LOSSES):
        training.log(100 * epoch, val_loss=loss, **({"epoch": epoch + 1} if counted else {}))
    saves = {e: training.save(100 * e + 1, f"{e}.pt", epoch=e if counted else None) for e in epochs}
    assert training.pick() == saves[best]


def test_a_bar_that_still_shows_the_last_epochs_value_does_not_count(training):
    for epoch, loss in enumerate(LOSSES):
        training.log(100 * epoch - 90, epoch=epoch, val_loss=[1, *LOSSES][epoch])
        training.log(100 * epoch, epoch=epoch, val_loss=loss)
        training.save(100 * epoch + 1, f"{epoch}.pt", epoch=epoch)
    assert training.pick().epoch == 2
    assert training.said == [
        f"the best is {training.project.path}/2.pt (epoch 2): it followed the lowest val_loss, "
        "0.3 at epoch 2."
    ]


@pytest.mark.parametrize(
    ("logged", "chosen"),
    [
        (("val_acc", "val_loss", "test_loss"), "lowest val_loss"),
        (("loss", "test_loss", "val/box_loss", "val_top5", "val_top1"), "highest val_top1"),
        (("loss", "best_val_loss", "eval_wer"), "lowest eval_wer"),
        (("train/box_loss", "metrics/recall(B)", "metrics/mAP50(B)"), "highest metrics/mAP50(B)"),
        (("train/loss", "rollout/ep_rew_mean", "eval/mean_reward"), "highest eval/mean_reward"),
        (("loss", "acc"), "lowest loss"),
    ],
)
def test_the_fittest_metric_is_used_in_its_direction(training, logged, chosen):
    for step, value in ((10, 0.5), (20, 0.1), (30, 0.9), (40, 0.6)):
        training.log(step, step=step, **dict.fromkeys(logged, value))
        training.save(step, f"{step}.pt", step=step)
    training.log(50, step=40, valid_loss=0.01)  # one value ranks nothing
    assert training.pick().step == (20 if "lowest" in chosen else 30)
    assert chosen in training.said[0]


@pytest.mark.parametrize("name", ["best.pt", "model_best.pth.tar", "best_model/model.pt"])
def test_the_trainers_own_best_needs_no_metric(training, name):
    training.save(1, name, role="weights", present=False)
    best = training.save(2, name, role="weights")
    training.save(3, "best-lr/last.pt")
    assert training.pick() == best


def test_among_several_files_named_best_the_metric_decides(training):
    for epoch, loss in enumerate(LOSSES):
        training.log(100 * epoch, epoch=epoch, val_loss=loss)
        training.save(100 * epoch + 1, f"best-{epoch}.pt", epoch=epoch)
    assert training.pick().epoch == 2


@pytest.mark.parametrize(
    ("fields", "fate"),
    [
        ({"epoch": 2, "present": False}, "is gone|has changed"),
        ({"epoch": 2, "state": "torn"}, "was torn"),
        ({"state": "missed", "role": "artifact", "sha256": None}, "was missed"),
    ],
)
def test_no_other_save_stands_in_for_a_best_that_cannot_be_had(training, fields, fate):
    for epoch, loss in enumerate(LOSSES):
        training.log(100 * epoch, epoch=epoch, val_loss=loss)
        training.save(100 * epoch + 1, f"{epoch}.pt", **fields if epoch == 2 else {"epoch": epoch})
    with pytest.raises(GuardError, match=rf"0.3 at epoch 2\): \S*2.pt .*({fate})"):
        training.pick()
    run, manifest = training.run, training.run.read_manifest()
    offered = [c for c in recorded_checkpoints(run) if c.number != 3]
    assert checkpoint_to_pull("best", run, manifest, offered) == []


def test_a_copy_under_another_name_does_stand_in(training):
    for epoch, loss in enumerate(LOSSES):
        training.log(100 * epoch, epoch=epoch, val_loss=loss)
        training.save(100 * epoch + 1, "last.pt", epoch=epoch, present=epoch == 4)
        training.save(100 * epoch + 2, f"weights-{epoch}.pt", epoch=epoch, role="weights")
    assert training.pick().path.endswith("weights-2.pt")


def test_nan_is_never_best_as_a_value_or_as_weights(training):
    for epoch, loss in enumerate([math.nan, 0.7, 0.0]):
        training.log(100 * epoch, epoch=epoch, val_loss=loss)
        training.save(100 * epoch + 1, f"{epoch}.pt", epoch=epoch, finite=epoch < 2)
    training.save(202, "best.pt", epoch=2, finite=False)
    assert training.pick().epoch == 1


def test_a_resume_keeps_its_checkpoints_value_and_drops_later_ones(training):
    for epoch, loss in enumerate([0.9, 0.3, 0.1]):
        training.save(100 * epoch, f"{epoch}.pt", epoch=epoch)
        training.log(100 * epoch + 5, epoch=epoch, val_loss=loss, superseded=epoch > 0)
    [first] = training.run.read_manifest().attempts
    update(training.run, attempts=[first, replace(first, number=2, resumed_from=2)])
    training.save(400, "again-2.pt", epoch=2, attempt=2)
    training.log(405, epoch=2, val_loss=0.5, attempt=2)
    assert training.pick().epoch == 1


def test_with_no_sign_of_their_order_none_is_best(training):
    for loss in LOSSES:
        training.log(500, source="csv", val_loss=loss)
    training.save(100, "a.pt", present=False)
    training.save(300, "a.pt")
    with pytest.raises(GuardError, match="nothing shows which save"):
        training.pick()


def test_a_number_is_a_step_then_an_epoch_then_part_of_a_name(training):
    by_step, by_epoch = training.save(1, "a.pt", step=2, epoch=1), training.save(2, "b.pt", epoch=3)
    training.save(3, "c.pt", epoch=2)
    by_name = [training.save(n, f"resnet50_{n:02}_0.{n}1.h5") for n in (3, 4)]
    assert list(map(training.pick, (2, 3, 4))) == [by_step, by_epoch, by_name[1]]
    with pytest.raises(GuardError, match="no checkpoint of step or epoch 50"):
        training.pick(50)


def test_a_run_with_only_nan_weights_names_a_pick_that_works(training):
    save = training.save(1, "a.pt", epoch=4, finite=False)
    with pytest.raises(GuardError, match=r"\(epoch 4\) are NaN.*@4$"):
        training.pick("last")
    assert training.pick(4) == save


def test_the_store_takes_an_epoch_and_does_not_swap_a_changed_save_for_another(training):
    training.save(1, "early.pt", step=10, epoch=1)
    training.save(2, "late.pt", step=20, epoch=1)
    store, to = Store(training.run.runs_dir), training.project.path / "to.pt"
    store.checkout("@1", to=to)
    assert to.read_bytes() == b"late.pt 2"
    (training.project.path / "late.pt").write_bytes(b"other")
    with pytest.raises(GuardError, match="no checkpoint of step or epoch 1"):
        store.checkout("@1", to=to.with_name("again.pt"))
