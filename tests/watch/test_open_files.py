import subprocess
import sys

from guard.checkpoints.names import is_part_of_a_save
from guard.watch import open_files


def being_written(pids, patterns):
    return open_files.being_written(pids, lambda path: is_part_of_a_save(path, patterns))


def test_only_saves_that_are_open_for_writing_count(begin, cwd):
    saves = ["a.pt", "b.pt.tmp", ".c.ckpt.part", "checkpoint-5/state.json", "d.msgpack"]
    (cwd / "checkpoint-5").mkdir()
    (cwd / "dataset.bin").write_text("read only")
    writer = begin().spawn(
        f"""
        files = [open(name, "wb", 0) for name in {[*saves, "train.log", "gone.pt"]}]
        for file in files:
            file.write(b"abc")
        os.unlink("gone.pt")
        dataset = open("dataset.bin")
        pause()
        """
    )
    pids = [writer.process.pid]
    assert being_written(pids, ["*.msgpack"]) == {str(cwd / name): 3 for name in saves}
    writer.kill()
    assert being_written(pids, []) == {}


def test_tracking_imports_nothing_heavy():
    code = """if True:
        import sys, guard.watch.open_files
        assert "msgspec" not in sys.modules
        import guard.checkpoints.tracker
        assert not {"numpy", "psutil", "rich", "torch"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
