"""A trainer that saves what it is told to, when it is told to, under guard or bare.

`Trainer` is the test's end. This file is also the program, which takes its orders from a socket.
"""

import json
import math
import os
import socket
import struct
import sys
from pathlib import Path

SIZE_BYTES = 8192


def checkpoint_bytes(step, kind="whole", part=0):
    """A file's contents, which differ for each step and part. `kind` is whole, torn or nan."""
    from support.checkpoint_files import pack_safetensors

    value = math.nan if kind == "nan" else step + part / 4
    tensor = "F32", [SIZE_BYTES // 8], struct.pack("<f", value) * (SIZE_BYTES // 8)
    data = pack_safetensors({"weight": tensor, "optimizer.exp_avg": tensor}, step)
    return data[: len(data) * 3 // 4] if kind == "torn" else data


def write(path, step, kind="whole", part=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(checkpoint_bytes(step, kind, part))


class Trainer:
    """Starts the program through `launch`, which is given its environment, and talks to it."""

    def __init__(self, project, launch):
        address = f"guard-test-{os.urandom(8).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{address}")
            listener.listen()
            listener.settimeout(0.1)
            self.process = launch(project.env | {"TEST_ORDERS": address})
            self._channel = self._accept(listener)
        self.hello = json.loads(self._channel.readline())

    def _accept(self, listener):
        while self.process.poll() is None:
            try:
                connection = listener.accept()[0]
            except TimeoutError:
                continue
            with connection:
                return connection.makefile("rw")
        raise AssertionError(f"it exited with {self.process.returncode} before it trained")

    def save(self, paths, step, kind="whole"):
        """Save one part to each path, and wait until that is done."""
        self._order("save", list(map(str, paths)), step, kind)
        self._channel.readline()

    def exit(self, code):
        self._order("exit", code)
        return self.wait()

    def wait(self):
        self._channel.close()
        return self.process.wait(timeout=120)

    def _order(self, *order):
        print(json.dumps(order), file=self._channel, flush=True)


def install(project):
    """Write the program as the project's train.py."""
    tests = str(Path(__file__).parents[1])
    project.write(
        "train.py",
        f"import sys\nsys.path.insert(0, {tests!r})\nfrom support.obedient import main\nmain()\n",
    )


def main():
    import support.checkpoint_files  # noqa: F401 (now, so that no save includes the import)

    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{os.environ['TEST_ORDERS']}")
    channel = connection.makefile("rw")
    hello = {
        "pid": os.getpid(),
        "cwd": os.getcwd(),
        "run": os.environ.get("GUARD_RUN_ID"),
        "checkpoint": sys.argv[sys.argv.index("--resume") + 1] if "--resume" in sys.argv else None,
    }
    print(json.dumps(hello), file=channel, flush=True)
    for line in channel:
        match json.loads(line):
            case "save", paths, step, kind:
                for part, path in enumerate(paths):
                    write(path, step, kind, part)
                print(file=channel, flush=True)
            case "exit", code:
                sys.exit(code)
