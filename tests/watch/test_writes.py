"""Which bytes show that a tree wrote a file. A real keeper relays a script that obeys its stdin."""

import marshal
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from guard.core import procfs
from guard.supervisor import keeper
from guard.watch.window import TICK_NS
from guard.watch.writes import TreeWrites

from support.waiting import wait_for

SIZE_BYTES = 5833
_START = """
import os, sys
channel, output, printed = map(int, sys.argv[2:])
if not (child := os.fork()):
    for line in sys.stdin:
        exec(line)
        os.rmdir("busy")
    os._exit(0)
os.close(printed)
os.execv(sys.executable, [sys.executable, "-I", "-S", sys.argv[1], str(channel), str(child)])
"""


class Tree:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "output.log"
        self.channel, theirs = socket.socketpair()
        output, self._printed = os.pipe()
        passed = theirs.fileno(), output, self._printed
        command = [sys.executable, "-BIS", "-c", _START, keeper.__file__, *map(str, passed)]
        self.keeper = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=passed
        )
        theirs.close()
        os.close(output)
        os.close(self._printed)
        config = {"log": str(self.log), "max_log_bytes": None, "heartbeat": False}
        self.channel.sendall(marshal.dumps(config | {"streams": [(output, 1)]}))
        self.writes = TreeWrites(lambda: procfs.children(self.keeper.pid), self.keeper.pid)
        self.print(1)
        self.poll()

    def do(self, line):
        (self.folder / "busy").mkdir()
        os.write(self.keeper.stdin.fileno(), f"{line}\n".encode())
        wait_for(lambda: not (self.folder / "busy").exists())

    def save(self, name, size_bytes):
        self.do(f"with open({name!r}, 'wb') as file: file.write(bytes({size_bytes}))")

    def print(self, size_bytes, *, is_logged=True):
        before = self.log.stat().st_size if self.log.exists() else 0
        self.do(f"os.write({self._printed}, bytes({size_bytes}))")
        if is_logged:
            wait_for(lambda: self.log.exists() and self.log.stat().st_size == before + size_bytes)

    def end(self):
        self.keeper.stdin.close()
        with self.channel.makefile("rb") as reports:
            assert marshal.load(reports)[0] == "exit"
            self.channel.sendall(marshal.dumps("drain"))
            while marshal.load(reports) != ("flushed",):
                pass

    def poll(self):
        """A poll that the keeper's own writing disturbs is dropped, so there are several."""
        for _ in range(3):
            time.sleep(2 * TICK_NS / 1e9)
            self.writes.poll()
        time.sleep(2 * TICK_NS / 1e9)

    def fit(self, *, has_rival):
        file = (path := self.folder / "model.pt").stat()
        self.writes.note_file(str(path), file.st_ino, file.st_mtime_ns, file.st_size)
        self.poll()
        return self.writes.fit(file.st_ino, has_rival=has_rival)


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path)
    with tree.channel, tree.keeper:
        yield tree
        tree.channel.sendall(marshal.dumps("bye"))


@pytest.mark.parametrize("has_rival", [True, False])
@pytest.mark.parametrize("size_bytes", [SIZE_BYTES, 100_000])
def test_a_save_matches_whatever_is_printed_and_though_the_run_ends(tree, size_bytes, has_rival):
    tree.save("model.pt", size_bytes)
    tree.print(40_000)
    tree.end()
    assert tree.fit(has_rival=has_rival) == "exact"


def test_what_the_keeper_logged_is_not_the_trees_once_the_run_has_ended(tree):
    (tree.folder / "model.pt").write_bytes(bytes(100_000))
    tree.print(45_000)
    tree.end()
    assert tree.fit(has_rival=True) == "short"


@pytest.mark.parametrize("size_bytes", [SIZE_BYTES, 100_000])
def test_output_of_a_files_size_is_no_match(tree, size_bytes):
    (tree.folder / "model.pt").write_bytes(bytes(size_bytes))
    tree.print(size_bytes)
    assert tree.fit(has_rival=False) == "enough"


def test_output_that_the_keeper_has_yet_to_read_is_no_match_beside_another_run(tree):
    (tree.folder / "model.pt").write_bytes(bytes(SIZE_BYTES))
    tree.keeper.send_signal(signal.SIGSTOP)
    try:
        tree.print(SIZE_BYTES + 100, is_logged=False)
        assert tree.fit(has_rival=True) == "enough"
    finally:
        tree.keeper.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("more_bytes", [100, 2000])
def test_another_small_file_of_about_that_size_is_no_match_beside_another_run(tree, more_bytes):
    (tree.folder / "model.pt").write_bytes(bytes(SIZE_BYTES))
    tree.save("module.pyc", SIZE_BYTES + more_bytes)
    assert tree.fit(has_rival=True) == "enough"


def test_a_small_zip_matches_beside_another_run_though_its_headers_are_written_twice(tree):
    tree.do("import zipfile; archive = zipfile.ZipFile('model.pt', 'w')")
    tree.do("[archive.writestr(name, bytes(99)) for name in ('w', 'step')]; archive.close()")
    assert tree.fit(has_rival=True) == "exact"
