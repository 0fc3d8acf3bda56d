"""For a training script under test: a record of what it did, and a place to be stopped at.

Copy this file into a `site-packages`, so that the agent takes it for a library.
"""

import hashlib
import os
import sys
import time

import torch


def tick(*what):
    """Note a piece of work. If the file `stop-at` holds its number, wait to be asked to stop."""
    rank = os.environ.get("RANK", "0")
    with open(f"ticks{rank}.txt", "a+") as file:
        print(*what, file=file)
        file.seek(0)
        count = len(file.readlines())
    trainer = sys.modules.get("_guard_agent.trainer")
    if rank == "0" and trainer and trainer.this.step and os.path.exists("stop-at"):
        with open("stop-at") as file:
            is_due = count >= int(file.read())
        if is_due:
            os.rename("stop-at", "waiting")
            while not trainer.this.request:
                time.sleep(0.005)


def finish(*values):
    """Note a digest of these models, tensors and numbers."""
    digest = hashlib.sha256()
    for value in values:
        parts = value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]
        for part in parts:
            digest.update(repr(part.tolist() if torch.is_tensor(part) else part).encode())
    with open(f"ticks{os.environ.get('RANK', '0')}.txt", "a") as file:
        print("finished", digest.hexdigest(), file=file)
