"""The driver's checkpoint calls for a machine with no GPU, with the rules that a real one keeps.

    with Driver(project, cards) as driver:      # before guard starts; `cards` is nvml.Cards
        guard = start(project, CUDA_TRAINER)
        driver.allocate(pid, 2 * GIB)           # on card 0; 0 frees it

Every call blocks while its target is stopped. A checkpointed pid leaves NVML's list. A Restore
without room fails, and then so does every later one.
"""

import os
import socketserver
import struct
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from guard.core.units import GIB, MIB

RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)
_OUT_OF_MEMORY, _OPERATING_SYSTEM, _ILLEGAL_STATE, _NOT_SUPPORTED = 2, 304, 401, 801
_USABLE_BYTES = 24 * GIB - 512 * MIB

# Its "CUDA calls" block while it is locked, and it holds 300 MiB more RAM while checkpointed.
# Like a CUDA program, it maps one pool and any managed memory from a file named nvidia-uvm.
CUDA_TRAINER = """
def cuda():
    held = None
    while os.path.exists(f"locked{os.getpid()}"):
        if os.path.exists(f"checkpointed{os.getpid()}"):
            held = held or b"x" * (300 << 20)
        time.sleep(0.02)
signal.signal(signal.SIGTERM, lambda *_: (cuda(), save("last.pt", step=7), os._exit(0)))
def map_uvm(size_bytes):
    import mmap
    with open("nvidia-uvm", "a+b") as device:
        device.truncate(size_bytes)
        return mmap.mmap(device.fileno(), size_bytes)
pool = map_uvm(2 << 20)
managed = [map_uvm(int(mib) << 20) for mib in os.environ.get("MANAGED_MIB", "").split()]
note("ready", os.getpid())
while not os.path.exists("end"):
    cuda()
    time.sleep(0.02)
"""


class Driver:
    def __init__(self, project, cards):
        self._project, self._cards = project, cards
        self._vram, self._states = {}, {}
        self.calls, self.managed_memory, self.init_error = [], False, 0
        self.may_checkpoint, self.may_restore = threading.Event(), threading.Event()
        self.may_checkpoint.set()
        self.may_restore.set()
        folder = Path(project.env["NVML_STAND_IN"]).parent
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True
        )
        name = project.env["LIBCUDA_STAND_IN"] = f"libcuda-{os.urandom(8).hex()}"
        self._server = socketserver.ThreadingUnixStreamServer(f"\0{name}", self._handle)
        self._server.daemon_threads = True

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def state(self, pid):
        return self._states.get(pid, RUNNING)

    def allocate(self, pid, size_bytes):
        self._vram[pid] = size_bytes
        self._cards.set(0, processes=self._on_card())

    def _on_card(self):
        return {p: n for p, n in self._vram.items() if n and self.state(p) in (RUNNING, LOCKED)}

    def _handle(self, line, *_):
        call, pid = line.recv(64).decode().split()
        if call == "Init":
            line.sendall(struct.pack("ii", self.init_error, 0))
            return
        self.calls.append(call)
        with suppress(psutil.Error):
            while psutil.Process(int(pid)).status() == psutil.STATUS_STOPPED:
                time.sleep(0.02)
        error = 0 if call == "GetState" else self._move(call, int(pid))
        with suppress(BrokenPipeError):  # the caller was killed
            line.sendall(struct.pack("ii", error, self.state(int(pid))))

    def _move(self, call, pid):
        before, after = {
            "Lock": (RUNNING, LOCKED),
            "Checkpoint": (LOCKED, CHECKPOINTED),
            "Restore": (CHECKPOINTED, LOCKED),
            "Unlock": (LOCKED, RUNNING),
        }[call]
        if self.state(pid) != before:
            return _OPERATING_SYSTEM if self.state(pid) == FAILED else _ILLEGAL_STATE
        if call == "Checkpoint" and self.may_checkpoint.wait() and self.managed_memory:
            return _NOT_SUPPORTED
        if call == "Restore":
            self.may_restore.wait()
        if call == "Restore" and sum(self._on_card().values()) + self._vram[pid] > _USABLE_BYTES:
            self._states[pid] = FAILED
            return _OUT_OF_MEMORY
        self._states[pid] = after
        for name, there in (("checkpointed", after == CHECKPOINTED), ("locked", after != RUNNING)):
            marker = self._project.path / f"{name}{pid}"
            marker.touch() if there else marker.unlink(missing_ok=True)
        self._cards.set(0, processes=self._on_card())
        return 0
