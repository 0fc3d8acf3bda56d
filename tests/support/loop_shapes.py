"""Plain training loops, by name. Each follows `loops.PRELUDE`."""

from textwrap import dedent

from support.loops import ONE_MODEL

_EPOCHS = """
for epoch in range(3):
    for batch, in loader:
        step(batch)
"""

# How they come by their batches.
_DATA = {
    "shuffled loader": "loader = DataLoader(data, 6, shuffle=True)" + _EPOCHS,
    "loader with its own generator": """
loader = DataLoader(data, 6, shuffle=True, generator=torch.Generator().manual_seed(5))"""
    + _EPOCHS,
    "weighted sampler": """
sampler = torch.utils.data.WeightedRandomSampler(x.abs().sum(1), 24)
loader = DataLoader(data, 6, sampler=sampler)"""
    + _EPOCHS,
    **{
        name: f"""
class Noisy(Dataset):
    def __len__(self):
        return len(x)
    def __getitem__(self, row):
        return (x[row] + torch.randn(4) + random.random() + np.random.rand(),)
loader = DataLoader(Noisy(), 6, shuffle=True, num_workers=2, persistent_workers={persists})"""
        + _EPOCHS
        for name, persists in {"workers": False, "persistent workers": True}.items()
    },
    **{
        name: f"""
class Stream(IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for row in range(12 + 12 * (info.id if info else 1)):
            yield (x[row] * random.random(),)
loader = DataLoader(Stream(), 6, num_workers={workers})"""
        + _EPOCHS
        for name, workers in {"stream": 0, "stream in workers": 2}.items()
    },
    "generator that never ends": """
def repeat(loader):
    while True:
        yield from loader
source = repeat(DataLoader(data, 6, shuffle=True))
for number in range(10):
    step(next(source)[0])
""",
    "iterator in a variable": """
loader = DataLoader(data, 6, shuffle=True)
rest = iter(loader)
number = 0
while number < 10:
    try:
        batch = next(rest)
    except StopIteration:
        rest = iter(loader)
        batch = next(rest)
    step(*batch)
    number += 1
""",
    "numpy's generators": """
new, old, own = np.random.default_rng(3), np.random.RandomState(4), random.Random(5)
for number in range(10):
    step(x[new.integers(24, size=6)] + old.rand() * own.random())
""",
    "slices of a permutation": """
for epoch in range(3):
    for rows in torch.randperm(24).split(6):
        step(x[rows])
""",
    "shuffled list": """
rows = list(range(24))
for epoch in range(3):
    random.shuffle(rows)
    for first in range(0, 24, 6):
        step(x[rows[first : first + 6]])
""",
    "two loaders": """
first, second = DataLoader(data, 6, shuffle=True), DataLoader(data, 6, shuffle=True)
for epoch in range(3):
    for number, ((one,), (other,)) in enumerate(zip(first, second), 1):
        step(one + other / number)
""",
    "cycle": """
for batch, in itertools.islice(itertools.cycle(DataLoader(data, 6, shuffle=True)), 10):
    step(batch)
""",
    "generator expression": """
for epoch in range(3):
    for batch in (x[rows] * 2 for rows in np.array_split(np.random.permutation(24), 4)):
        step(batch)
""",
    "iterator class": """
class Batches:
    def __iter__(self):
        self.order, self.first = torch.randperm(24), 0
        return self
    def __next__(self):
        if self.first == 24:
            raise StopIteration
        self.first += 6
        return x[self.order[self.first - 6 : self.first]]
batches = Batches()
for epoch in range(3):
    for number, batch in enumerate(batches):
        step(batch + number)
""",
    "progress bars": """
from tqdm import tqdm, trange
for epoch in trange(3):
    with tqdm(DataLoader(data, 6, shuffle=True)) as bar:
        for batch, in bar:
            step(batch)
            bar.set_postfix(epoch=epoch)
""",
}

# What else they keep.
_STATE = {
    "averages and accumulation": """
average = {name: value.clone().float() for name, value in model.state_dict().items()}
for epoch in range(3):
    for number, (batch,) in enumerate(DataLoader(data, 4, shuffle=True)):
        loss_of(model, batch + average["0.bias"].sum()).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            for name, value in model.state_dict().items():
                average[name].lerp_(value.float(), 0.1)
finish(*average.values())
""",
    "scaler and schedulers": """
scaler = torch.amp.GradScaler("cpu", growth_interval=3)
warm = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda number: min(1, (number + 1) / 5))
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
averaged = torch.optim.swa_utils.AveragedModel(model)
for epoch in range(3):
    for batch, in DataLoader(data, 6, shuffle=True):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        warm.step()
        averaged.update_parameters(model)
    plateau.step(loss.item())
finish(averaged, scaler.get_scale())
""",
    "evaluation and the best weights": """
def evaluate():
    model.eval()
    with torch.no_grad():
        total = 0
        for batch, in DataLoader(data, 8):
            total += loss_of(model, batch).item()
    model.train()
    return total

best, history = float("inf"), []
for epoch in range(3):
    for batch, in DataLoader(data, 8, shuffle=True):
        step(batch)
    history.append(evaluate())
    if history[-1] < best:
        best, kept = history[-1], copy.deepcopy(model.state_dict())
model.load_state_dict(kept)
finish(history, evaluate())
""",
    "closures": """
def counter():
    count = 0
    def count_up():
        nonlocal count
        count += 1
        return count
    return count_up

def main():
    count_up, total = counter(), 0.0
    def note(value):
        nonlocal total
        total += value
    for epoch in range(3):
        for batch, in DataLoader(data, 6, shuffle=True):
            step(batch / count_up())
            note(batch.sum().item())
    return total

if __name__ == "__main__":
    finish(main())
""",
    "a finished loop before": """
for number in range(4):
    step(x[number::4])
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model[3].parameters(), 0.1, momentum=0.9)
teacher = copy.deepcopy(model).eval()
for epoch in range(2):
    for batch, in DataLoader(data, 6, shuffle=True):
        step(teacher(batch).detach())
""",
    "a loader that looks ahead, and yields its last batch in a handler": """
def with_is_last(loader):
    batches = iter(loader)
    current = next(batches)
    while True:
        try:
            following = next(batches)
            yield current, False
            current = following
        except KeyError:
            raise
        except StopIteration:
            if current:
                yield current, True
            break
for epoch in range(5):
    for (batch,), is_last in with_is_last(DataLoader(data, 12, shuffle=True)):
        step(batch * (1 + is_last))
""",
    "a Hugging Face dataset that is shuffled again each epoch": """
import datasets
from transformers.tokenization_utils_base import BatchEncoding
rows = datasets.Dataset.from_dict({"x": x.tolist()}).with_format("torch")
first = rows.select(range(4))
def collate(items):
    return BatchEncoding({"x": torch.stack([item["x"] for item in items])})
for epoch in range(3):
    rows = rows.shuffle(seed=epoch)
    for batch in list(DataLoader(rows, 8, collate_fn=collate)):
        step(batch["x"] + first[epoch]["x"])
""",
    "a dataset that opens its file on first use": """
import h5py
with h5py.File("rows.h5", "w") as file:
    file["x"] = x.numpy()
class Rows(Dataset):
    table = None
    def __len__(self):
        return len(x)
    def __getitem__(self, row):
        if not hasattr(self, "file"):
            self.file = h5py.File("rows.h5")
        if self.table is None:
            self.table = self.file["x"]
        return self.table[row]
loader = DataLoader(Rows(), 8, shuffle=True)
for epoch in range(3):
    for batch in loader:
        step(batch)
""",
    "averaged weights that a `with` swaps in": """
import contextlib
average = copy.deepcopy(model.state_dict())
@contextlib.contextmanager
def averaged():
    trained = copy.deepcopy(model.state_dict())
    model.load_state_dict(average)
    yield
    model.load_state_dict(trained)
for epoch in range(3):
    step(x)
    with averaged(), torch.random.fork_rng():
        for batch in x.split(6):
            step(batch + torch.randn(4))
""",
    "hooks and a parametrization that are added later": """
def with_momentum():
    last = [0]
    def hook(gradient):
        last[0] = gradient + last[0] / 2
        return last[0]
    return hook
model[0].bias.register_hook(with_momentum())
for number in range(10):
    step(x)
    if number in (1, 8):
        model[0].register_forward_hook(lambda module, inputs, output: output * 1.1)
        model[3].bias.register_hook(with_momentum())
    if number == 1:
        nn.utils.parametrizations.weight_norm(model[3])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
""",
    "settings of the process that change": """
import os
for number in range(10):
    step(x * float(os.environ.get("SCALE", 1)) + torch.rand(1).item())
    if number == 1:
        os.environ["SCALE"] = "2"
        torch.set_default_dtype(torch.float64)
""",
    "methods and large data with state": """
class Noise:
    def draw(self, seen=[]):
        seen.append(1)
        return len(seen) / 10
rows = [{"weight": 1.0} for _ in range(2000)]
hard, seen = rows[:2], [0] * 2000
for number in range(10):
    step(x * rows[1]["weight"] + Noise().draw() + sum(seen))
    seen[number] = 0.1
    if number == 8:
        hard[1]["weight"] = 3.0
""",
    "folds that use up a list, and skip what is done": """
import os
if os.path.exists("ticks0.txt"):
    raise SystemExit("it has been run")
rates = [0.1, 0.01]
while rates:
    optimizer = torch.optim.SGD(model.parameters(), rates.pop(), momentum=0.5)
    for batch in x.split(12 if rates else 3):
        step(batch)
""",
    "folds under accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
for fold in range(3):
    model, loader = make(), DataLoader(x[fold::2], 4, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        step(batch)
""",
    "a replay buffer": """
import collections, dataclasses
@dataclasses.dataclass
class Memory:
    rows: collections.deque
    seen: collections.Counter
memory = Memory(collections.deque(maxlen=8), collections.Counter())
number = 0
while True:
    memory.rows.extend(torch.randn(3, 4))
    memory.seen[number % 3] += 1
    step(torch.stack(random.sample(list(memory.rows), 3)))
    number += 1
    if number == 10:
        break
finish(memory.seen)
""",
}

# Those with models of their own.
_WHOLE = {
    "two optimizers": """
maker, judge = make(), make()
optimizers = [torch.optim.Adam(one.parameters(), 0.01) for one in (maker, judge)]
for epoch in range(2):
    for batch, in DataLoader(data, 6, shuffle=True):
        made = maker(torch.randn(6, 4))
        judge.zero_grad()
        loss_of(judge, batch - made.detach()).backward()
        optimizers[1].step()
        maker.zero_grad()
        loss_of(judge, made).backward()
        optimizers[0].step()
finish(maker, judge)
""",
    "folds": """
def train_fold(rows):
    model = make()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(2):
        for batch in x[rows].split(6):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return model

models = []
for fold in range(3):
    models.append(train_fold(torch.randperm(24)[:12]))
finish(*models)
""",
    "stages": """
def train(model, rate):
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    for batch, in DataLoader(data, 6, shuffle=True):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model

first = train(make(), 0.1)
second = copy.deepcopy(first)
second[3] = nn.Linear(6, 4)
train(second, 0.05)
train(second, 0.01)
finish(first, second)
""",
    "methods": """
class Trainer:
    made = 0
    def __init__(self):
        self.model, self.steps = make(), 0
        self.optimizer = torch.optim.RMSprop(self.model.parameters())
        self.loader = DataLoader(data, 6, shuffle=True)
    def step(self, batch):
        self.optimizer.zero_grad()
        loss = loss_of(self.model, batch)
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        Trainer.made += len(batch)
        return loss
    def run_epoch(self):
        total = 0
        for batch, in self.loader:
            total += self.step(batch).item()
        return total
    def run(self):
        for self.epoch in range(3):
            tick("epoch", self.epoch, self.run_epoch())
        return self

trainer = Trainer().run()
finish(trainer.model, trainer.steps, Trainer.made)
""",
    "no optimizer": """
model = make()
for number in range(10):
    model.zero_grad()
    loss_of(model, x[torch.randint(24, (6,))]).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
finish(model)
""",
    "an optimizer with a closure": """
model = make()
optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
for batch in x.split(4):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        return loss
    optimizer.step(closure)
finish(model)
""",
    "a recurrent state": """
model = nn.LSTM(4, 4)
optimizer, hidden = torch.optim.Adam(model.parameters()), None
for batch in x.split(3):
    output, hidden = model(batch, hidden and tuple(one.detach() for one in hidden))
    optimizer.zero_grad()
    output.square().mean().backward()
    tick(output.sum().item())
    optimizer.step()
finish(model)
""",
}

SHAPES = {
    **{
        name: f"{ONE_MODEL}{dedent(loop)}finish(model)\n" for name, loop in (_DATA | _STATE).items()
    },
    **_WHOLE,
}
