"""Train a small classifier on made-up points. It takes seconds on a CPU.

It knows nothing of guard, has no way to resume, and saves only when it has finished.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=Path())
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

torch.set_num_threads(1)  # a model this small only loses by more
torch.manual_seed(0)
points = torch.randn(8192, 2)
rings = (2 * points.norm(dim=1)).long() % 3
loader = DataLoader(TensorDataset(points, rings), batch_size=16, shuffle=True)
model = nn.Sequential(
    nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 3)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

for epoch in range(args.epochs):
    total = 0.0
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    scheduler.step()
    print(f"epoch={epoch} loss={total / len(loader):.4f}")

torch.save(model.state_dict(), args.out / "model.pt")
