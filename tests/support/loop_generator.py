"""Seeded training scripts, each a combination of the shapes that real ones have.

A script follows `loops.PRELUDE`. In its pieces, `S.` stands for where its state is kept: nothing,
for variables, or `self.`, for attributes.
"""

import random
from textwrap import dedent, indent

_DEFINITIONS = """
import collections, math, os, queue, threading, zlib
from tqdm import tqdm

class Noisy(Dataset):
    def __len__(self):
        return len(x)
    def __getitem__(self, row):
        return x[row] + torch.randn(4) + random.random() + np.random.rand()

class Stream(IterableDataset):
    def __iter__(self):
        for row in torch.randperm(12).tolist():
            yield x[row] * random.random()

class Batches:
    def __iter__(self):
        self.rest = list(torch.randperm(24).split(6))
        return self
    def __next__(self):
        if not self.rest:
            raise StopIteration
        return x[self.rest.pop()]

def repeat(source):
    while True:
        for batch in source:
            yield batch

def slices(rows, size):
    for first in range(0, len(rows), size):
        yield x[rows[first : first + size]]

def prefetched(source):
    ready = queue.Queue()
    def fill():
        for batch in [*source, None]:
            ready.put(batch)
    threading.Thread(target=fill, daemon=True).start()
    yield from iter(ready.get, None)
"""

_LOADER = "S.loader = DataLoader({})"

# The set-up of a source of batches, and an expression for one epoch's.
_SOURCES = [
    (_LOADER.format("x, 6"), "S.loader"),
    (_LOADER.format("Noisy(), 5, shuffle=True, drop_last=True"), "S.loader"),
    (_LOADER.format("x, 6, True, generator=torch.Generator().manual_seed(1)"), "S.loader"),
    (_LOADER.format("Noisy(), 6, True, num_workers=2"), "S.loader"),
    (_LOADER.format("Noisy(), 6, True, num_workers=1, persistent_workers=True"), "S.loader"),
    (_LOADER.format("Stream(), 3"), "S.loader"),
    (_LOADER.format("Stream(), 6, num_workers=2"), "S.loader"),
    (_LOADER.format("x, 6, True"), "(a + b for a, b in zip(S.loader, S.loader))"),
    (_LOADER.format("Noisy(), 6, True"), "map(torch.tanh, S.loader)"),
    ("S.endless = repeat(DataLoader(x, 8, True))", "itertools.islice(S.endless, 4)"),
    ("S.endless = itertools.cycle(DataLoader(x, 8, True))", "itertools.islice(S.endless, 4)"),
    ("S.rng = np.random.default_rng(2)", "slices(S.rng.permutation(24), 6)"),
    ("S.rng = random.Random(3)", "slices(S.rng.sample(range(24), 24), 6)"),
    ("S.batches = Batches()", "S.batches"),
    ("pass", "x[torch.randperm(24)].split(6)"),
    ("pass", "prefetched(x.split(6))"),
]

_BATCH_LOOPS = [
    "for number, batch in enumerate({batches}):\n{body}",
    "for number, batch in enumerate(tqdm({batches}, disable=epoch == 1)):\n{body}",
    "number = -1\nfor batch in {batches}:\n    number += 1\n{body}",
    "rest, number = iter({batches}), -1\n"
    "while (batch := next(rest, None)) is not None:\n    number += 1\n{body}",
    "rest = iter({batches})\nfor number in itertools.count():\n"
    "    try:\n        batch = next(rest)\n    except StopIteration:\n        break\n{body}",
]

_EPOCH_LOOPS = [
    "for epoch in range(2):\n{body}",
    "epoch = 0\nwhile epoch < 2:\n{body}\n    epoch += 1",
    "for epoch in itertools.count():\n{body}\n    if epoch == 1:\n        break",
    "try:\n    for epoch in [0, 1]:\n{deeper}\nfinally:\n    tick('left')",
]

_OPTIMIZERS = ["SGD({}, 0.05, momentum=0.9)", "AdamW({}, 0.01)", "RMSprop({}, 0.001)"]

# Its set-up, and what follows the loss of a batch.
_UPDATES = [
    ("pass", "S.optimizer.zero_grad()\nloss.backward()\nS.optimizer.step()"),
    (
        "pass",
        "loss.backward()\nif number % 2:\n    S.optimizer.step()\n    S.optimizer.zero_grad()",
    ),
    (
        "S.scaler = torch.amp.GradScaler('cpu', growth_interval=2)",
        "S.scaler.scale(loss).backward()\nS.scaler.step(S.optimizer)\nS.scaler.update()\n"
        "S.optimizer.zero_grad(set_to_none=False)",
    ),
]

# Its set-up, what follows each batch, and what follows each epoch.
_EXTRAS = [
    (
        "S.cosine = torch.optim.lr_scheduler.CosineAnnealingLR(S.optimizer, 9)",
        "S.cosine.step()",
        "",
    ),
    (
        "S.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(S.optimizer, patience=0)",
        "",
        "S.plateau.step(random.random())",
    ),
    (
        "S.average = copy.deepcopy(S.model).requires_grad_(False)",
        "for old, new in zip(S.average.parameters(), S.model.parameters()):\n"
        "    old.lerp_(new.detach(), 0.3)",
        "tick(S.average[0].weight.sum().item())",
    ),
    (
        "S.best = [math.inf, None]",
        "",
        """
S.model.eval()
total = 0
with torch.no_grad():
    for rows in DataLoader(x, 12):
        total += loss_of(S.model, rows).item()
if total < S.best[0]:
    S.best[:] = total, copy.deepcopy(S.model.state_dict())
S.model.load_state_dict(S.best[1])
S.model.train()""",
    ),
    (
        "S.judge = make()\nS.second = torch.optim.Adam(S.judge.parameters())",
        "S.second.zero_grad()\nloss_of(S.judge, S.model(batch).detach()).backward()\n"
        "S.second.step()",
        "",
    ),
    (
        "S.recent = collections.deque(maxlen=3)",
        "S.recent.append(loss.detach())",
        "tick(sum(S.recent).item())",
    ),
    (
        "S.noise = np.random.RandomState(6)",
        "S.optimizer.param_groups[0]['lr'] *= S.noise.uniform(0.9, 1)",
        "",
    ),
    ("pass", "", "S.model[0].requires_grad_(False)"),
]
_NATIVE_STATE = (
    "S.world = zlib.compressobj()",
    "tick(S.world.compress(b'step') + S.world.flush(zlib.Z_SYNC_FLUSH))",
    "",
)

# Each makes `train()`, which returns a model, or trains at once.
_LAYOUTS = {
    "top": "{set_up}\n{epochs}\nresults.append(model)",
    "function": "def train():\n{set_up1}\n{epochs1}\n    return model",
    "closure": "def train():\n{set_up1}\n    def run_epoch(epoch):\n{epoch2}\n{calls1}\n"
    "    return model",
    "class": "class Job:\n    def __init__(self):\n{set_up2}\n"
    "    def run_epoch(self, epoch):\n{epoch2}\n"
    "    def run(self):\n{calls2}\n        return self.model\n"
    "def train():\n    job = Job()\n    return job.run()",
}

_REPEATS = [
    "{train}",
    "if __name__ == '__main__':\n{train1}",
    "for fold in range(2):\n{train1}",
    "{train}\nx = x + results[0][3].bias.detach()\n{train}",
]


def generate(seed):
    rng = random.Random(seed)
    (source, batches), (updating, update) = rng.choice(_SOURCES), rng.choice(_UPDATES)
    extras = rng.sample(_EXTRAS, rng.randint(0, 4)) + [_NATIVE_STATE] * (rng.random() < 0.04)
    optimizer = rng.choice(_OPTIMIZERS).format("S.model.parameters()")
    set_ups, after_batch, after_epoch = ([extra[n] for extra in extras] for n in range(3))

    set_up = _lines("S.model = make()", f"S.optimizer = torch.optim.{optimizer}")
    set_up = _lines(set_up, source, updating, *set_ups)
    body = _lines("loss = loss_of(S.model, batch)", update, *after_batch)
    epoch = _lines(_fill(rng.choice(_BATCH_LOOPS), body, batches=batches), *after_epoch)
    epoch_loop, layout = rng.choice(_EPOCH_LOOPS), rng.choice(list(_LAYOUTS))
    pieces = {
        "set_up": set_up,
        "epoch": epoch,
        "epochs": _fill(epoch_loop, epoch),
        "calls": _fill(epoch_loop, "S.run_epoch(epoch)"),
    }
    code = _LAYOUTS[layout].format(**_at_each_depth(pieces))
    code = code.replace("S.", "self." if layout == "class" else "")
    defined, train = ("", code) if layout == "top" else (code, "results.append(train())")
    repeated = rng.choice(_REPEATS).format(**_at_each_depth({"train": train}))
    return _lines(_DEFINITIONS, defined, "results = []", repeated, "finish(*results)\n")


def _lines(*pieces):
    return "\n".join(dedent(piece) for piece in pieces if piece)


def _fill(loop, body, **others):
    return loop.format(body=indent(body, "    "), deeper=indent(body, "        "), **others)


def _at_each_depth(pieces):
    depths = {"": "", "1": "    ", "2": "        "}
    return {f"{name}{n}": indent(pieces[name], by) for name in pieces for n, by in depths.items()}
