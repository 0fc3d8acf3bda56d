"""Ultralytics, from a model's description and made-up images: 3 epochs of 6 batches."""

import os
from pathlib import Path

from common import at, note_result, option

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": os.getcwd()}

import numpy as np
from PIL import Image
from ultralytics import YOLO, settings

settings.update(sync=False)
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
    at(f"step {done}")


model = YOLO(option("model", "yolo11n.yaml"))
model.add_callback("on_train_batch_start", on_batch)
model.add_callback("on_val_batch_start", lambda _: at(f"evaluation {done}"))
model.train(
    data="data.yaml",
    epochs=3,
    imgsz=64,
    batch=2,
    nbs=option("nbs", 2),
    warmup_epochs=option("warmup", 1),
    close_mosaic=1,
    seed=7,
    device="cpu",
    plots=False,
    amp=False,
    project=os.path.abspath("out"),
)
note_result(
    *model.trainer.model.state_dict().values(), *model.trainer.ema.ema.state_dict().values()
)
