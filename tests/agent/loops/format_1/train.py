"""The script whose snapshot lies beside it. Its sums are exact on any processor."""

import torch
from ticks import tick

weight = torch.nn.Parameter(torch.zeros(2))
optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)
rows = (row for row in range(1, 99))
for epoch in range(2):
    for batch in torch.utils.data.DataLoader([1.0, 2.0, 3.0]):
        optimizer.zero_grad()
        (weight.sum() * batch * next(rows)).sum().backward()
        tick(epoch, weight.tolist())
        optimizer.step()
