import hashlib
import random
import shutil
import time

import pytest

from guard.runs import checkpoints

from support.checkpoint_files import write_torch


@pytest.mark.parametrize("seed", range(3))
def test_after_any_saves_renames_and_deletions_the_records_agree_with_the_disk(begin, cwd, seed):
    run = begin().track()
    chance = random.Random(seed)
    folders = [cwd / "out" / name for name in ("a", "b", "checkpoint-1", "checkpoint-2")]
    for step in range(80):
        folder, other = chance.sample(folders, 2)
        path, target = (f / f"{chance.choice('xyz')}.pt" for f in (folder, other))
        action = chance.random()
        if action < 0.6 or not path.exists():
            write_torch(path, seed=step)
        elif action < 0.7:
            path.unlink()
        elif action < 0.8:
            shutil.rmtree(folder)
        elif other.exists():
            path.rename(target)
        else:
            folder.rename(other)
        time.sleep(chance.choice([0, 0, 0.002, 0.03]))
    found = run.finish()
    on_disk = {str(p): hashlib.sha256(p.read_bytes()).hexdigest() for p in cwd.rglob("*.pt")}
    assert checkpoints.artifact_hashes(found) == on_disk
    assert run.check_sums() == len(on_disk)
    torn = [c for c in found if c.state == "torn" and c.files != []]
    assert all(c.files and "an earlier save" in c.problem for c in torn)  # every file is whole
