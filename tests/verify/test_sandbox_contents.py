"""What a replay finds in its sandbox, and that it cannot change the project."""

import hashlib
import os
import shutil
import subprocess

import pytest

from support.comparing import commit_all, git
from support.project import GUARD
from support.trainers import script

# Its checkpoint depends on the bytes of each file named. A replay then spoils all that it can.
READER = """
assert not os.path.exists("out/m.pt") and not os.path.exists("out/done")
names = Path("names").read_text().split()
seen = [(name, os.path.getsize(name), open(name, "rb").read(99)) for name in names]
save("out/m.pt", step=1, seed=repr(seen))
note("out/done")
if "-replay" in os.environ["GUARD_RUN_ID"] and "--spoil" in sys.argv:
    for name in names:
        for spoil in (
            lambda: open(name, "ab").write(b"more"),
            lambda: Path(name).resolve().write_text("new"),
            lambda: Path(name + ".cache").write_text("new"),
            lambda: os.remove(name),
        ):
            try:
                spoil()
            except OSError:
                pass
"""
LARGE_BYTES = 2 << 30  # more than is ever copied; the files are sparse


def run_reader(project, names, *options):
    project.write("names", " ".join(names))
    project.guard("exec", *options, "train.py", "--spoil")


def commit_reader(project, ignored=""):
    project.write(".gitignore", f"out/\n{ignored}")
    script(project, READER)
    commit_all(project)


def large(project, name):
    os.truncate(project.write(name, name), LARGE_BYTES)


def state_of(project):
    paths = (
        p for p in project.path.parent.rglob("*") if {"guard-runs", "cache"}.isdisjoint(p.parts)
    )
    return {p: (p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.is_file()}


def assert_replays(project, *options):
    before = state_of(project)
    replayed = project.guard("replay", "train", *options)
    assert "identical in bytes" in replayed.stdout
    assert state_of(project) == before
    assert os.listdir(project.runs_dir / ".replays") == [".gitignore"]
    return replayed.stderr


def can_mount():
    return subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
def test_data_that_git_does_not_hold_is_seen_wherever_it_lies_and_is_never_changed(project):
    project.write("inner/.gitignore", "*.dat\n")
    commit_all(project, "inner")
    project.write("data/prepare.py")
    (project.path / "tracked-link").symlink_to(project.path.parent / "far")
    commit_reader(project, "*.dat\n/deep\n")
    names = ["data/a.dat", "deep/er/b", "inner/c.dat", "untracked.csv", "out/old", "cloned/d.py"]
    for name in (*names, "../far/e", "../near/f", "input/g"):
        project.write(name, name)
    commit_all(project, "cloned")
    (project.path / "deep/link").symlink_to("../../near")
    (project.path / "own.dat").symlink_to(project.write("linked.dat"))
    links = ["tracked-link/e", "deep/link/f", "own.dat"]
    run_reader(project, [*names, *links, "input/g"], "--input", "input")
    (project.path / "data/a.dat").unlink()
    project.write("data/a.dat", "data/a.dat")
    said = assert_replays(project, "--ignore", "data")  # it spoils its input, too
    assert "are taken as they are now: data/a.dat." in said


@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
@pytest.mark.slow
def test_large_data_is_mounted_and_is_never_changed(project):
    project.write("data/prepare.py")
    commit_reader(project, "*.dat\n")
    names = ["data/a.dat", "odd,set:1/b.dat", "out/earlier/c.dat"]
    for name in names:
        large(project, name)
    os.truncate(project.write("input/d.dat"), 65 << 20)
    small = project.write("odd,set:1/small.dat", "small")
    links = {"absolute": project.write("../far/e.dat", "e"), "relative": "../f.dat", "own": small}
    project.write("f.dat", "f")
    for name, target in links.items():
        (small.parent / name).symlink_to(target)
        names.append(f"odd,set:1/{name}")
    run_reader(project, [*names, str(small.relative_to(project.path))], "--input", "input")
    assert_replays(project)


@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
@pytest.mark.slow
def test_where_mounts_are_forbidden_large_data_is_left_out_or_linked_with_a_warning(project):
    commit_reader(project, "*.dat\n")
    large(project, "set/a.dat")
    project.write("names", "set/a.dat")
    project.guard("exec", "train.py")

    def replay(*options):
        forbid = 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"'  # in this namespace only
        command = ["unshare", "-Ur", "sh", "-c", forbid, "sh", GUARD, "replay", "train", *options]
        return subprocess.run(
            command, cwd=project.path, env=project.env, capture_output=True, text=True
        )

    refused, linked = replay(), replay("--input", "set")
    assert (refused.returncode, linked.returncode) == (1, 0)
    assert "not in the replay: set." in refused.stderr
    assert "a write to them changes the original: set." in linked.stderr


@pytest.mark.slow
def test_the_repositorys_settings_shape_files_that_have_changed_since(project):
    for name in ("crlf.txt", "edited.txt", "a.up", "b.up", "away/file"):
        project.write(name, "one\ntwo\n")
    (project.path / "link").symlink_to("crlf.txt")
    commit_reader(project)
    project.write(".git/info/attributes", "*.up filter=upper -text\n*.py -text\n")
    project.write(".git/info/exclude", "private.py\n")
    project.write(".git/info/sparse-checkout", "/*\n!/away/\n")
    settings = {"core.autocrlf": "true", "core.symlinks": "false", "core.sparseCheckout": "true"}
    settings |= {"filter.upper.smudge": "tr a-z A-Z", "filter.upper.clean": "tr A-Z a-z"}
    for setting in settings.items():
        git(project, "config", *setting)
    names = ["crlf.txt", "edited.txt", "a.up", "b.up", "link"]
    for name in names:
        (project.path / name).unlink()
    git(project, "read-tree", "-mu", "HEAD")
    git(project, "checkout", "--", *names)
    assert (project.path / "crlf.txt").read_bytes() == b"one\r\ntwo\r\n"
    project.write("edited.txt", "one\nmixed\r\n")
    project.write("b.up", "Mixed Case\n")
    project.write("private.py")
    script(project, f"assert not os.path.exists('away')\n{READER}")
    run_reader(project, names)
    for name in names:
        project.write(name, "changed")
    assert_replays(project)


@pytest.mark.slow
def test_a_tracked_file_is_taken_as_the_run_found_it_even_if_git_would_not_write_it_so(project):
    project.write("secret.txt", "stored")
    project.write(".gitattributes", "secret.txt filter=locked\n")
    commit_reader(project)
    project.write("secret.txt", "opened")
    git(project, "update-index", "--assume-unchanged", "secret.txt")
    for setting in ({"smudge": "false", "clean": "cat", "required": "true"}).items():
        git(project, "config", f"filter.locked.{setting[0]}", setting[1])
    run_reader(project, ["secret.txt"])
    assert "a git filter failed" in assert_replays(project)


@pytest.mark.slow
def test_an_lfs_file_that_has_changed_comes_from_the_repositorys_own_objects(project):
    key = hashlib.sha256(b"weights").hexdigest()
    project.write(
        "w.dat", f"version https://git-lfs.github.com/spec/v1\noid sha256:{key}\nsize 7\n"
    )
    commit_reader(project)
    project.write(f".git/lfs/objects/{key[:2]}/{key[2:4]}/{key}", "weights")
    project.write("w.dat", "weights")
    git(project, "update-index", "--assume-unchanged", "w.dat")
    run_reader(project, ["w.dat"])
    project.write("w.dat", "changed")
    assert_replays(project)
    shutil.rmtree(project.path / ".git/lfs")
    assert "only Git LFS pointers" in project.guard("replay", "train", expect=1).stderr
