import math
import time
from bisect import bisect

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.core.write_times import WriteTimes
from guard.metrics.history import read_history
from guard.metrics.stdout import parse

from support.collecting import append, collect, collecting, latest, series, start_run
from support.waiting import wait_for


@pytest.mark.parametrize(
    ("line", "step", "values"),
    [
        ("loss=0.31", None, {"loss": 0.31}),
        ("[Epoch 2] Val: loss=0.3", None, {"epoch": 2, "val_loss": 0.3}),
        ("Epoch 2 Validation - Loss: 0.3", None, {"epoch": 2, "validation_loss": 0.3}),
        ("Val Epoch: 2 Loss: 0.3", None, {"epoch": 2, "val_loss": 0.3}),
        ("step 5 train: loss=0.5 | val: loss=0.3", 5, {"loss": 0.5, "val_loss": 0.3}),
        ("[val] acc=0.9 [train] acc=0.95", None, {"val_acc": 0.9, "acc": 0.95}),
        ("step 5 eval: 3.2s loss=0.3", 5, {"loss": 0.3}),
        ("INFO:test:step 5 loss=0.3", 5, {"loss": 0.3}),
        ("10:00:00 - test - INFO - step 5 loss=0.3", 5, {"loss": 0.3}),
        ("step=50 loss=1.25 entropy=2.5 batch_size=8", 50, {"loss": 1.25, "entropy": 2.5}),
        ("Step 1,200/5,000 | Loss: 3e-2 | LR: 1e-4.", 1200, {"loss": 0.03, "lr": 1e-4}),
        ("iter 10: loss 2.3026, time 12.5ms, mfu 3.1%", 10, {"loss": 2.3026}),
        ("step 0: train loss 4.2, val loss 4.3", 0, {"train_loss": 4.2, "val_loss": 4.3}),
        ("Epoch [2/5], Step [100/600], Loss: 0.5", None, {"epoch": 2, "loss": 0.5}),
        ("Test set: Average loss: 0.03, Accuracy: 9890/10000 (99%)", None, {"test_loss": 0.03}),
        ("\x1b[32mloss\x1b[0m=\x1b[1m0.5\x1b[0m acc: 91.5%", None, {"loss": 0.5, "acc": 91.5}),
        (
            "Epoch 3: 45%|██ | 45/100 [00:01<00:02, 31.2it/s, v_num=0, train_loss=0.25]",
            None,
            {"epoch": 3, "train_loss": 0.25},
        ),
        (
            "{'loss': '0.6931', 'grad_norm': 'inf', 'learning_rate': '5e-05', 'epoch': '0.5'}",
            None,
            {"loss": 0.6931, "grad_norm": math.inf, "learning_rate": 5e-5, "epoch": 0.5},
        ),
        ('{"global_step": 7, "eval/f1": 0.5}', 7, {"eval/f1": 0.5}),
        ("9/9 ━━ 1s 2ms/step - accuracy: 0.9 - loss: 0.3", None, {"accuracy": 0.9, "loss": 0.3}),
        ("loss: tensor(0.5000, grad_fn=<MeanBackward0>)", None, {"loss": 0.5}),
        (
            " [2026-01-02 10:00:00] iteration       10/     100 | consumed samples:   80 | elapsed "
            "time per iteration (ms): 83.6 | learning rate: 1.0E-04 | global batch size:   8 | "
            "lm loss: 1.0E+01 | mtp_1 loss: 2.0E+00 | loss scale: 4096.0 | grad norm: 2.5 |",
            10,
            {
                "consumed_samples": 80,
                "learning_rate": 1e-4,
                "loss": 10,
                "mtp_1_loss": 2,
                "grad_norm": 2.5,
            },
        ),
        (
            "3: validation loss at iteration 50 | lm loss value: 2.0E+00 | lm loss PPL: 7.4E+00 | ",
            50,
            {"validation_loss": 2, "validation_loss_ppl": 7.4},
        ),
        (
            " validation loss at iteration 90 on test set | lm loss value: 2.0E+00 | ",
            90,
            {"test_loss": 2},
        ),
        ("Validation loss at step 20: 0.5", 20, {"validation_loss": 0.5}),
        (
            "Epoch 2, global step 18: 'val_loss' reached 0.60000 (best 0.30000), saving model",
            18,
            {"epoch": 2, "val_loss": 0.6},
        ),
        ("Best epoch: 2, val_loss=0.3", None, {"best_val_loss": 0.3}),
        ("New best model! step 20 acc 0.9", None, {"best_acc": 0.9}),
        ("best=0.2, loss=0.3", None, {"loss": 0.3}),
        ("step 5 loss 0.3 (best loss 0.2)", 5, {"loss": 0.3, "best_loss": 0.2}),
        ("step 5 avg loss 0.4 loss 0.3", 5, {"avg_loss": 0.4, "loss": 0.3}),
        ("epoch 3 iou=0.7 lr=0.1 is_best=True", None, {"epoch": 3, "iou": 0.7, "lr": 0.1}),
        ("iou=0.7 dice=0.8 lr=0.1", None, {"iou": 0.7, "dice": 0.8, "lr": 0.1}),
        ("12:00:01 INFO step=2 loss=1 api_key=1234 hf_token=5678 password=9", 2, {"loss": 1}),
    ],
)
def test_the_usual_ways_to_print_a_metric_are_understood(line, step, values):
    (point,) = parse(line, 0.0)
    assert (point.step, point.values) == (step, values)


@pytest.mark.parametrize(
    "line",
    [
        "lr=0.001 batch_size=32 epochs=10 seed=1",
        "Namespace(lr=0.1, aux_loss=0.4, epoch=3)",
        "loss_weight: 0.5, loss_scale=65536.0, grad_acc=4.0, precision=16",
        "Map: 100%|██████| 10/10 [00:00<00:00, 99.0 examples/s]",
        "HTTP Error 404: error: 404",
        "    best_loss = 1e9",
        "Epoch 0:   0%|    | 0/100 [00:00<?, ?it/s, loss=nan]",
        "saved out/model-loss=0.31.ckpt",
        "loss=0,31",
        "model: half=False, batch=4, iou=0.6, lr0=0.1",
        "{'epoch': 90, 'batch_size': 8, 'seed': 1, 'amp': True, 'dice_loss': 0.5}",
        "Hyperparameters: kl=0.1",
        "batch_size: 8\nkl: 0.1\noptimizer: adam",
        "  moe_aux_loss_coeff .............. 0.01\n  loss_scale ...... 1.0\n  top_p ...... 0.9",
        '    {\n        "train": {\n            "loss": 0.5\n',
        "| name | value |\n| loss | 0.5 |\n-------",
        "the loss information is in loss 2 of 3",
    ],
)
def test_settings_and_other_noise_are_no_metrics(line):
    assert list(parse(line, 0.0)) == []


@given(st.floats(allow_nan=False), st.integers(0, 10**12))
def test_any_printed_float_comes_back_exactly(value, step):
    (point,) = parse(f"step={step} loss={value}", 0.0)
    assert (point.step, point.values) == (step, {"loss": value})


def test_a_bar_that_is_drawn_again_adds_nothing(project):
    run = start_run(project)
    append(run.log_file, "".join(f"\r {n}/9 [loss={1 / (n // 3 + 1):.2f}]" for n in range(9)))
    collect(run)
    assert series(run) == [(None, 1.0), (None, 0.5), (None, 0.33)]


def test_a_line_is_read_whole_though_the_log_is_rotated_in_the_middle_of_it(project):
    run = start_run(project)
    with collecting(run) as reported:
        append(run.log_file, "step=1 loss=0.9\nstep=2 loss=0.")
        wait_for(lambda: reported.last)
        append(run.log_file, "8\nstep=3 loss=0.")
        run.log_file.rename(run.older_log_file)
        append(run.log_file, "75\nstep=4 loss=0.6")
    assert series(run) == [(1, 0.9), (2, 0.8), (3, 0.75), (4, 0.6)]


def test_of_a_flood_the_newest_lines_are_read_and_the_user_is_told(project):
    run = start_run(project)
    append(run.log_file, "".join(f"step={n} loss={n}.5\n" for n in range(200_000)))
    reported = collect(run)
    assert latest(run) == {"step": 199_999, "loss": 199_999.5}
    assert len(series(run)) < 5000
    assert all(loss == step + 0.5 for step, loss in series(run))
    assert "grows too fast" in reported.warnings[0]


def test_binary_output_with_no_line_breaks_hides_nothing_after_it(project):
    run = start_run(project)
    append(run.log_file, b"loss\xff\x00=" * 50_000 + b"\nloss=0.5\n")
    assert collect(run).warnings == []
    assert latest(run) == {"loss": 0.5}


def test_an_average_is_a_metric_of_its_own_beside_the_plain_one(project):
    run = start_run(project)
    append(run.log_file, "loss 0.5\nloss 0.3\nAverage loss: 0.4\nAverage acc: 0.9\n")
    append(run.log_file, "***** train metrics *****\n  epoch = 2.0\n  train_loss = 0.4\n")
    append(run.log_file, "***** eval metrics *****\n  epoch = 2.0\n  eval_loss = 0.6\n")
    collect(run)
    assert latest(run) == {"loss": 0.3, "average_loss": 0.4, "acc": 0.9, "eval_loss": 0.6}


def test_a_box_of_stable_baselines_is_one_point_even_if_it_is_read_in_parts(project):
    run = start_run(project)
    with collecting(run) as reported:
        append(run.log_file, "acc=0.5\n------\n| rollout/        |     |\n")
        append(run.log_file, "|    ep_rew_mean  | 22  |\n| time/ |  |\n")
        wait_for(lambda: reported.last)
        append(run.log_file, "|    total_timesteps | 256 |\n| train/ |  |\n")
        append(run.log_file, "|    clip_range | 0.2 |\n|    loss | 1.2e+03 | \n------\n")
    assert latest(run) == {"step": 256, "acc": 0.5, "rollout/ep_rew_mean": 22, "train/loss": 1200}


def test_a_line_has_the_time_at_which_it_was_printed_however_late_it_is_read(project):
    run, between = start_run(project), []
    times = WriteTimes(str(run.log_file))
    for text in ("loss=0.5\n", "\rloss=0.4", "\rloss=0.", "3\n"):
        append(run.log_file, text)
        times.note(run.log_file.stat().st_size)
        between.append(time.time() + 0.01)
        wait_for(lambda: time.time() > between[-1] + 0.03)
    collect(run)
    written = [bisect(between, point.time_s) for point in read_history(run)]
    assert (series(run), written) == ([(None, 0.5), (None, 0.4), (None, 0.3)], [0, 1, 3])


def test_the_keeper_dates_a_line_and_not_the_output_after_it(project):
    project.write(
        "train.py",
        """
        import os, pathlib, time
        print("loss=0.5", flush=True)
        log = pathlib.Path(os.environ["GUARD_RUN_DIR"], "output.log")
        while not (log.exists() and log.read_text()):
            time.sleep(0.01)
        time.sleep(0.1)
        print("acc=0.5")
        """,
    )
    project.guard("exec", "train.py")
    first, second = project.record("metrics.jsonl")
    assert first["time"] < second["time"]
