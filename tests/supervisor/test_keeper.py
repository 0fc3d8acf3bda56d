import subprocess
import sys

from guard.supervisor import keeper


def test_the_keeper_stays_small_by_importing_neither_typing_nor_re():
    command = [sys.executable, "-I", "-S", "-X", "importtime", keeper.__file__]
    printed = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "guard.process.reaper" in imported
    assert imported.isdisjoint({"typing", "re"})
