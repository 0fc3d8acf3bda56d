"""Keras: 3 epochs of 6 steps."""

import os

from common import WORDS, at, note_result, option

os.environ["KERAS_BACKEND"] = option("backend", "torch")
os.environ["KERAS_HOME"] = "keras-home"

import keras
import numpy as np


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x))

    def __len__(self):
        return len(self.x) // 4

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return self.x[rows] + np.random.rand(), self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Moments(keras.callbacks.Callback):
    step = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.step += 1
        at(f"step {self.step}", self.model.optimizer.learning_rate.numpy())

    def on_test_batch_begin(self, batch, logs=None):
        at(f"evaluation {self.step}")


def endless(batches):
    while True:
        yield from (batches[index] for index in range(5))


keras.utils.set_random_seed(7)
x = np.random.randn(24, 4).astype("float32")
y = x.sum(1)
layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((4,)),
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.Dense(1),
    ]
)
model.compile(keras.optimizers.Adam(option("lr", 0.01)), "mse", metrics=["mae"])
callbacks = [
    Moments(),
    keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
    keras.callbacks.ReduceLROnPlateau(mode="max", patience=1, factor=0.5),
    keras.callbacks.EarlyStopping(mode="max", patience=9, restore_best_weights="best" in WORDS),
    keras.callbacks.CSVLogger("log.csv"),
]
if "saves" in WORDS:
    callbacks.append(keras.callbacks.ModelCheckpoint("last.keras"))
data = {"x": x, "y": y, "batch_size": option("batch", 4), "shuffle": "in_order" not in WORDS}
if "dataset" in WORDS:
    data = {"x": Batches(x, y), "steps_per_epoch": option("steps", 0) or None}
elif "endless" in WORDS:
    data = {"x": endless(Batches(x, y)), "steps_per_epoch": 6}
history = model.fit(
    **data, epochs=3, validation_data=(x[:6], y[:6]), validation_batch_size=2, callbacks=callbacks
)
note_result(*model.get_weights(), *history.history.values(), np.random.rand())
