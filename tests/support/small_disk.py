"""A disk small enough to fill: a tmpfs in a mount namespace of the test's own."""

import errno
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


class SmallDisk:
    """`enter(cwd)` prefixes a command that sees it at `mount`. The test sees it at `path`."""

    def __init__(self, pid, mount):
        self.mount, self.path = mount, Path(f"/proc/{pid}/root{mount}")
        self._pid = pid

    def enter(self, cwd):
        return ["nsenter", f"-t{self._pid}", "-U", "-m", "--preserve-credentials", f"--wdns={cwd}"]

    def fill(self):
        with pytest.raises(OSError) as error, (self.path / "filler").open("ab", 0) as filler:
            for _ in range(1 << 16):
                filler.write(bytes(4096))
        assert error.value.errno == errno.ENOSPC

    def free(self):
        (self.path / "filler").unlink()


@contextmanager
def small_disk(mount, size):
    mount.mkdir(exist_ok=True)
    holder = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && read line'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", holder, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            pytest.skip("this machine allows no user namespaces")
        yield SmallDisk(process.pid, mount)
