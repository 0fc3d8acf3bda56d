"""State that a snapshot cannot hold is named at the first steps, and again at the resume."""

import pytest

from support.loops import ONE_MODEL

pytestmark = pytest.mark.trainers

LOOP = "\nfor number in range(9):\n    step(x)\n"


@pytest.mark.parametrize(
    ("set_up", "why"),
    [
        ("import zlib\nworld = zlib.compressobj()", "`world` is a zlib.Compress"),
        ("import queue\nready = queue.Queue()", "`ready` is a queue.Queue"),
        (
            "import tempfile\nbest = tempfile.TemporaryDirectory(dir='.')\n"
            "torch.save(x, f'{best.name}/x.pt')",
            "`best` is a temporary folder",
        ),
        (
            "import functools\nnoise = functools.cache(lambda: torch.randn(4))\nnoise()",
            "`noise` is a cache of random draws",
        ),
        (
            "import threading, time\n"
            "threading.Thread(target=lambda: time.sleep(99), daemon=True).start()",
            "another thread",
        ),
    ],
)
def test_native_state_and_threads_make_a_resume_inexact(forked, set_up, why):
    run = forked(ONE_MODEL, set_up, LOOP)
    assert run.attempt(stop_at=3) is None
    assert [why in message for message in run.said("warning", "message")] == [True]
    assert run.attempt() == 0
    assert why in run.inexact_because[0]


@pytest.mark.parametrize(
    ("loop", "why"),
    [
        ("import os\nfor entry in os.scandir('/proc'):\n    step(x)", "position of its loop"),
        ("list(step(x) for number in range(9))", "no loop around its steps"),
        (
            "def epoch():\n    for number in range(9):\n        yield step(x)\nlist(epoch())",
            "inside a model or generator",
        ),
        (
            "from torch.distributed import device_mesh, fsdp, init_process_group\n"
            "store = torch.distributed.HashStore()\n"
            "init_process_group('gloo', store=store, rank=0, world_size=1)\n"
            "fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh('cpu', (1,)))\n"
            "optimizer = torch.optim.AdamW(model.parameters())" + LOOP,
            "spread over ranks, by FSDP",
        ),
        ("step(x)\n" * 9, "no loop around its steps"),
        (
            "import threading\n"
            "def train():\n"
            "    for number in range(9):\n"
            "        step(x)\n"
            "thread = threading.Thread(target=train)\n"
            "thread.start(), thread.join()",
            "outside its main thread",
        ),
    ],
)
def test_a_loop_that_cannot_be_saved_says_so_and_runs_on(forked, loop, why):
    run = forked(ONE_MODEL, loop)
    assert run.attempt() == 0
    assert [why in problem for problem in run.said("trainer", "problem")] == [True]


def test_a_temporary_folder_is_seen_in_a_with(forked):
    loop = """
    import tempfile
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for number in range(9):
            step(x)
            torch.save(x, f"{folder}/best.pt")
    """
    run = forked(ONE_MODEL, loop)
    assert (run.attempt(stop_at=3), run.attempt()) == (None, 0)
    assert "temporary folder" in run.inexact_because[0]


def test_a_gradient_that_is_due_through_an_earlier_step_is_missed_aloud(forked):
    loop = """
    earlier = model(x)
    other = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.1)
    for number in range(9):
        earlier.sum().backward()
        tick(number)
        other.step()
        earlier = model(x)
    """
    run = forked(ONE_MODEL, loop)
    assert (run.attempt(stop_at=3), run.attempt()) == (None, 0)
    assert "a gradient was due" in run.inexact_because[0]
