"""Ultralytics, from a model's description and made-up images: 3 epochs of 6 batches."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from common import at, note_result, option
from PIL import Image

# The Makefile installs it apart, and says why. It is to use no network, not even for its font.
sys.path.append(f"{sys.prefix}/ultralytics")
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": os.getcwd()}
from ultralytics import YOLO, settings, utils
from ultralytics.utils.nms import TorchNMS

settings.update(sync=False)
(utils.USER_CONFIG_DIR / "Arial.ttf").touch()
if "+cpu" in torch.__version__:  # PyPI's torchvision cannot load its operators without CUDA's torch
    for name in ("torchvision::nms", "torchvision::qnms"):
        torch.library.define(name, "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision

    torchvision.ops.nms = TorchNMS.nms

if not Path("data.yaml").exists():
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for number in range(12):
        pixels = np.random.default_rng(number).integers(0, 255, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"images/{number}.png")
        Path(f"labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    Path("data.yaml").write_text(f"path: {os.getcwd()}\ntrain: images\nval: images\nnames: [box]\n")

done = 0


def on_batch(trainer):
    global done
    done += 1
    at(f"step {done}", rate=trainer.optimizer.param_groups[0]["lr"])


model = YOLO(option("model", "yolo11n.yaml"))
model.add_callback("on_train_batch_start", on_batch)
model.add_callback("on_val_batch_start", lambda _: at(f"evaluation {done}"))
model.train(
    data="data.yaml",
    epochs=3,
    imgsz=64,
    batch=option("batch", 2),
    nbs=option("nbs", 2),
    warmup_epochs=option("warmup", 1),
    close_mosaic=1,
    seed=7,
    optimizer="SGD",
    lr0=option("lr", 0.01),
    device="cpu",
    plots=False,
    amp=False,
    project=os.path.abspath("out"),
)
note_result(
    *model.trainer.model.state_dict().values(), *model.trainer.ema.ema.state_dict().values()
)
