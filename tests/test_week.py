"""A week with a sweep: submit, edit the code, lose the daemon, fail, resume, tabulate, prune."""

import csv
import statistics

import pytest

from support.job_queue import QueueHarness
from support.waiting import wait_for

MODEL = """
import torch

def make():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
"""

TRAIN = """
import argparse, os, time, torch
from model import make
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int)
parser.add_argument("--out")
args = parser.parse_args()
torch.manual_seed(args.seed)
model, rows = make(), torch.randn(32, 4)
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for step in range(1, 21):
    loss = (model(rows)[:, 0] - rows.sum(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step={step} val_loss={loss.item():.6f}", flush=True)
    while step == 10 and os.path.exists("evening"):
        time.sleep(0.05)
    if step == 15 and (args.lr, args.seed) == (0.1, 1) and os.path.exists("bad disk"):
        raise OSError("Input/output error")
torch.save(model.state_dict(), f"{args.out}/model.pt")
"""


@pytest.mark.trainers
def test_a_week_with_a_sweep(project):
    def table(*options):
        lines = project.guard("ls", "--sweep", "lrs", "--csv", *options).stdout
        return list(csv.DictReader(lines.lstrip("\ufeff").splitlines()))

    harness = QueueHarness(project)
    for name, text in {"model.py": MODEL, "train.py": TRAIN, "evening": "", "bad disk": ""}.items():
        project.write(name, text)
    grid = "--grid", "lr=0.001,0.1", "--grid", "seed=0,1"
    submitted = project.guard(
        "submit", "--sweep", "lrs", *grid, "train.py", "--out", "{output_dir}"
    )
    runs = [project.runs_dir / run_id for run_id in submitted.stdout.split()]
    project.write("model.py", "raise NotImplementedError('half-way through an edit')")

    harness.start_daemon("--cpu-jobs", "2")
    wait_for(lambda: all(project.status(run).get("metrics") for run in runs[:2]), 200)
    harness.kill_daemon()
    (project.path / "evening").unlink()
    wait_for(lambda: all(project.manifest(run)["state"] == "completed" for run in runs[:2]))
    harness.start_daemon("--cpu-jobs", "2")
    wait_for(lambda: not harness.queue.entries(), 200)
    assert [project.manifest(run)["state"] for run in runs] == [*["completed"] * 3, "failed"]
    assert [(row["lr"], row["n"]) for row in table("--group-by", "lr")] == [
        ("0.001", "2"),
        ("0.1", "1"),
    ]

    (project.path / "bad disk").unlink()
    assert "1 queued again, 3 completed" in project.guard("resume", "--sweep", "lrs").stderr
    wait_for(lambda: not harness.queue.entries(), 200)
    assert [len(project.manifest(run)["attempts"]) for run in runs] == [1, 1, 1, 2]

    losses = [float((run / "output.log").read_text().rpartition("=")[2]) for run in runs]
    best, worst = table("--group-by", "lr", "--sort", "val_loss")
    assert (best["lr"], best["n"], worst["n"]) == ("0.1", "2", "2")
    assert float(best["val_loss"]) == pytest.approx(statistics.mean(losses[2:]))
    assert float(best["val_loss_sd"]) == pytest.approx(statistics.stdev(losses[2:]))

    project.guard("prune", "--sweep", "lrs", "--keep-best", "1", "--last", "--yes")
    kept = [run for run in runs if (run / "output/model.pt").exists()]
    assert kept == [runs[losses.index(min(losses))]]
    assert table("--group-by", "lr", "--sort", "val_loss") == [best, worst]
    project.guard("verify", kept[0].name)
