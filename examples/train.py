"""Train a small classifier to tell the arms of a spiral apart. It takes seconds on a CPU.

An ordinary script that knows nothing of guard, with two habits worth copying: it saves when it is
sent SIGTERM, and a resumed run ends with exactly the tensors of an unbroken one.

    guard exec examples/train.py --steps 600
    guard exec examples/train.py --steps 900 --resume out/step-600.pt
"""

import argparse
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ARMS, POINTS, BATCH_SIZE, WIDTH = 5, 4096, 64, 128


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR")
    parser.add_argument("--steps", type=positive, default=600, help="the step to end at")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-every", type=positive, default=200, metavar="STEPS")
    parser.add_argument("--log-every", type=positive, default=50, metavar="STEPS")
    parser.add_argument("--workers", type=int, default=2, help="DataLoader processes")
    parser.add_argument("--resume", type=Path, metavar="PATH", help="a checkpoint to carry on from")
    return parser.parse_args()


def spiral(seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.arange(POINTS) % ARMS
    radius = torch.rand(POINTS, generator=generator)
    angle = arm * 2 * math.pi / ARMS + 4 * radius + 0.2 * torch.randn(POINTS, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


def shuffled_batches(seed: int, steps_done: int) -> Iterator[list[int]]:
    """Each epoch's order follows from the seed, so the step alone says where to carry on."""
    first_epoch, skipped = divmod(steps_done, POINTS // BATCH_SIZE)
    for epoch in count(first_epoch):
        generator = torch.Generator().manual_seed(seed * 1_000_003 + epoch)
        yield from (
            torch.randperm(POINTS, generator=generator).view(-1, BATCH_SIZE)[skipped:].tolist()
        )
        skipped = 0


def save(path: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = {
        "step": step,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng": torch.get_rng_state(),  # dropout draws from these
        "cuda_rng": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    print(f"saved {path}", flush=True)


def load(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, lr: float) -> int:
    state = torch.load(path, map_location="cpu", weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    for group in optimizer.param_groups:
        group["lr"] = lr  # or the checkpoint's would silently overrule --lr
    torch.set_rng_state(state["rng"])
    if state["cuda_rng"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda_rng"])
    return state["step"]


def main() -> None:
    args = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for repeatable sums on a GPU
    torch.set_num_threads(1)  # a model this small only loses by more
    torch.manual_seed(args.seed)
    model = nn.Sequential(
        nn.Linear(2, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(WIDTH, ARMS),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    steps_done = load(args.resume, model, optimizer, args.lr) if args.resume else 0
    loader = DataLoader(
        spiral(args.seed),
        batch_sampler=islice(
            shuffled_batches(args.seed, steps_done), max(0, args.steps - steps_done)
        ),
        num_workers=args.workers,
        generator=torch.Generator(),  # or starting it would draw from dropout's generator
    )

    # The handler only takes note: a save in the middle of a step would hold half an update.
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    for step, (points, arms) in enumerate(loader, start=steps_done + 1):
        loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        stopping = stop.is_set()
        last = stopping or step == args.steps
        if last or step % args.log_every == 0:
            print(f"step={step} loss={loss.item():.4f}", flush=True)
        if last or step % args.save_every == 0:
            save(args.out / f"step-{step}.pt", step, model, optimizer)
        if stopping:
            sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
