"""What the training scripts here share. Words on their command lines choose how they train."""

import hashlib
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch

WORDS = sys.argv[1:]


def option(name, default):
    given = [word.partition("=")[2] for word in WORDS if word.startswith(f"{name}=")]
    return type(default)(given[-1]) if given else default


def at(moment, rate=None):
    """Note a moment. If the test has named it, wait there until guard has asked for a snapshot."""
    is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    if is_first:
        with open("moments.txt", "a") as file:
            print(moment, rate and float(rate), sep=",", file=file)
    if os.path.exists(f"wait at {moment}"):
        Path("waiting").touch()
        while sys.modules["_guard_agent.trainer"].this.request is None:
            time.sleep(0.01)


def note_result(*values):
    digest = hashlib.sha256()
    for value in values:
        value = value.numpy(force=True) if torch.is_tensor(value) else value
        digest.update(np.asarray(value).tobytes())
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        with open("result.txt", "a") as file:
            print(digest.hexdigest(), file=file)


class Rows(torch.utils.data.Dataset):
    """Each row is augmented from every kind of generator."""

    def __init__(self, count, seed=0):
        self.noise = np.random.default_rng(seed)
        self.x = torch.tensor(self.noise.normal(size=(count, 4)), dtype=torch.float32)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.noise.random() + torch.rand(4)
        x = self.x[index] + 0.1 * noise
        if "unrepeatable" in WORDS:
            x += random.SystemRandom().random()
        return {"x": x, "labels": self.x[index].sum()}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = Rows(count)

    def __iter__(self):
        return (self.rows[index] for index in np.random.permutation(len(self.rows)))


def network():
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
