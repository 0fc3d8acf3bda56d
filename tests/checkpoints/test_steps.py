"""Steps and epochs, under the names that real trainers use."""

import pytest

from guard.checkpoints.steps import Position, position_by_name

from support.checkpoint_files import write_safetensors, write_torch


@pytest.mark.parametrize(
    ("path", "step", "epoch"),
    [
        ("epoch=3-step=400-v1.ckpt", 400, 3),  # Lightning
        ("epoch=02-val_loss=0.31.ckpt", None, 2),
        ("checkpoint-500", 500, None),  # Hugging Face
        ("style-step00000010-state", 10, None),  # kohya
        ("weights.03-0.45.h5", None, 3),  # Keras
        ("model_07.keras", None, 7),
        ("cp-0004.weights.h5", None, 4),
        ("resnet50.h5", None, None),
        ("weights/epoch10.pt", None, 10),  # Ultralytics
        ("best_coco_bbox_mAP_epoch_12.pth", None, 12),  # mmengine
        ("iter_0000100", 100, None),  # Megatron
        ("checkpoint_3_4000.pt", 4000, 3),  # fairseq
        ("rl_model_1000_steps.zip", 1000, None),  # stable-baselines3
        ("ep3-ba400-rank0.pt", 400, 3),  # Composer
        ("200", 200, None),  # Orbax
        ("ckpt_rank1_400.pt", 400, None),
        ("ckpt_rank1.pt", None, None),
        ("model_step10k.pt", 10000, None),
        ("model_3_epoch.pt", None, 3),
        ("3_epochs_400_steps.pt", 400, 3),
        ("seed_42_epoch_3_step_400.pt", 400, 3),
        ("resnet_50_epoch_best.pt", None, None),
        ("net_epochs10_max_steps=900.pt", None, None),
        ("checkpoint_20260131.pt", None, None),
        ("model-00001-of-00002.safetensors", None, None),
        ("epoch418/adapter_model.safetensors", None, 418),
        ("lr0.1_epoch10/model.pt", None, None),
    ],
)
def test_what_a_name_alone_says(path, step, epoch):
    assert position_by_name(f"/out/{path}") == (step, epoch)


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("checkpoint-3.pth.tar", Position(epoch=3), (None, 3)),  # timm
        ("checkpoint4.pt", Position(epoch=3), (None, 3)),
        ("checkpoint4.pt", Position(900, 4), (900, 4)),
        ("checkpoint_0.pt", Position(epoch=6), (None, 6)),  # a rank's
        ("ckpt_4000.pt", Position(epoch=3), (4000, 3)),
        ("epoch_4.pth", Position(900, 3), (900, 4)),
    ],
)
def test_a_bare_number_that_is_too_low_for_the_epoch_is_no_step(name, contents, expected):
    assert position_by_name(name, contents) == expected


def test_accelerates_own_counters_are_no_steps(begin, cwd):
    run = begin()
    for name in ("lora-step00000020-state", "checkpoints/checkpoint_1", "checkpoint-30", "state"):
        write_safetensors(cwd / name / "model.safetensors")
        write_torch(cwd / name / "optimizer.bin", optimizer=True)
        write_torch(cwd / name / "random_states_0.pkl", step=1)
    run.finish()
    assert dict(run.table("step")) == {
        "lora-step00000020-state": 20,
        "checkpoints/checkpoint_1": None,
        "checkpoint-30": 30,
        "state": None,
    }


def test_a_trainers_state_file_gives_the_epoch_once_that_is_whole(begin, cwd):
    run = begin()
    for step, epoch in (10, 2.5), (12, 3.0):
        folder = write_safetensors(cwd / f"checkpoint-{step}/model.safetensors").parent
        state = f'{{"global_step": {step}, "epoch": {epoch}, "log": [{{"epoch": 1, "step": 4}}]}}'
        (folder / "trainer_state.json").write_text(state)
    assert {(found.step, found.epoch) for found in run.finish()} == {(10, None), (12, 3)}
