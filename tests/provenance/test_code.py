import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.provenance import patch
from guard.provenance.redaction import Redactor
from guard.provenance.secret_names import MARKER

from support.provenance import commit, files_holding, gathered, git, rewrite, write

LINES = "".join(f"x{n} = {n}\n" for n in range(30))
SECRET_LINE = 'password = "s3cr3t-value"\n'


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    return tmp_path / "repo"


def recorded(repo, **options):
    return gathered(repo, until="git", **options)


def replayed(repo, found):
    fresh = repo.parent / "fresh"
    git(repo, "clone", "-q", ".", str(fresh))
    git(fresh, "checkout", "-q", found.git_sha)
    git(fresh, "apply", str(found.run.resolve(found.git.diff)))
    return fresh


def tree(folder):
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else path.read_bytes(),
            path.lstat().st_mode & 0o100,
        )
        for path in folder.rglob("*")
        if (path.is_symlink() or path.is_file()) and not {".git", "guard-runs"} & set(path.parts)
    }


def test_outside_a_repository_nothing_is_said_of_git(repo):
    found = gathered(repo)
    assert not hasattr(found, "git_dirty") and found.troubles == []


def test_outputs_data_and_environments_leave_a_tree_clean(repo):
    sha = commit(repo, {"train.py": "", ".gitignore": "local.py\n"})
    names = "local.py out/a.pt log.txt env/pyvenv.cfg env/bin/a.py guard-runs/old/a.py data/a.json"
    write(repo, dict.fromkeys(names.split(), "x"))
    found = recorded(repo, inputs=["data"], meanwhile=lambda: rewrite(repo / "out/m.json", "{}"))
    assert (found.git_sha, found.git_dirty, found.git.branch) == (sha, False, "main")
    assert (found.git.diff, found.git.changed) == (None, False)


def test_the_diff_turns_a_fresh_checkout_into_the_working_tree(repo):
    names = "edited.py staged.py gone.py moved.py mode.sh link.py emptied.py folder/a.py file"
    commit(repo, dict.fromkeys(names.split(), LINES) | {"gone.bin": b"\0\1", "empty": ""})
    git(repo, "config", "diff.noprefix", "true")
    git(repo, "mv", "moved.py", "renamed.py")
    git(repo, "rm", "-q", "folder/a.py", "file")
    for name in ("gone.py", "gone.bin", "link.py", "empty"):
        (repo / name).unlink()
    (repo / "link.py").symlink_to("edited.py")
    (repo / "mode.sh").chmod(0o755)
    write(repo, {"staged.py": "first\n" + LINES, "folder": "now a file\n", "file/a.py": "a\n"})
    git(repo, "add", "staged.py", "folder")
    write(repo, {"edited.py": LINES.replace("x3 ", "y ").replace("x20", "z") + "no newline"})
    write(repo, {"emptied.py": "", "new/__init__.py": "", "new/c.yaml": "a: 1\r\n"})
    write(repo, {'a "b" *.py': "1\n", "caf\udce9\n.py": b"\xe9\n"})
    before = {p: p.stat().st_mtime_ns for p in (repo / ".git").rglob("*")}
    found = recorded(repo)
    assert (found.git_dirty, found.git.left_out, found.git.changed) == (True, [], False)
    assert {p: p.stat().st_mtime_ns for p in (repo / ".git").rglob("*")} == before
    assert tree(replayed(repo, found)) == tree(repo)


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_a_diff_holds_no_secret_and_still_applies(repo, object_format):
    with_secret = dict.fromkeys(
        ["near.py", "next.py", "removed.py", "gone.py"], SECRET_LINE + LINES
    )
    commit(repo, with_secret | {"only.py": SECRET_LINE}, f"--object-format={object_format}")
    git(repo, "remote", "add", "origin", "https://ada:s3cr3t-value@example.com/a.git")
    edits = {
        "near.py": SECRET_LINE + LINES.replace("x1 ", "y "),
        "next.py": SECRET_LINE + "added = 1\n" * 50 + LINES,
        "removed.py": LINES,
        "only.py": "",
    }
    write(repo, edits | {"new.py": SECRET_LINE})
    (repo / "gone.py").unlink()
    found = recorded(repo)
    assert files_holding("s3cr3t-value", found.run.path) == []
    assert found.git.remote_url == f"https://ada:{MARKER}@example.com/a.git"
    assert [(r.key, r.path) for r in found.redactions if r.source == "git_diff"] == [
        ("password", "new.py")
    ]
    assert "+y = 1" in found.run.resolve(found.git.diff).read_text()
    result = {name: data.decode() for name, (data, _) in tree(replayed(repo, found)).items()}
    assert result == edits | {"new.py": f'password = "{MARKER}"\n'}


def test_what_is_large_binary_or_secret_is_named_and_left_out(repo):
    commit(repo, {"train.py": "", ".env": "A=1", "a.bin": b"\0"})
    write(repo, {"train.py": "1\n", ".env": "A=2", "a.bin": b"\0\0", "big.py": "#" * 2**21})
    commit(repo / "nested", {"a.py": ""})
    found = recorded(repo)
    assert found.git.left_out == [".env", "a.bin", "big.py", "nested/"]
    assert (replayed(repo, found) / "train.py").read_text() == "1\n"


def test_a_changed_submodule_makes_the_tree_dirty(repo):
    commit(repo / "sub", {"a.py": ""})
    commit(repo, {"train.py": ""})
    write(repo, {"sub/a.py": "1"})
    found = recorded(repo)
    assert (found.git_dirty, found.git.left_out) == (True, ["sub"])


def test_before_the_first_commit_the_diff_holds_all_the_source(repo):
    git(repo, "init", "-q")
    write(repo, {"train.py": "a = 1\n"})
    found = recorded(repo)
    assert (found.git_sha, found.git_dirty) == (None, True)
    assert "+a = 1\n" in found.run.resolve(found.git.diff).read_text()


def test_an_edit_or_a_commit_after_the_start_is_marked(repo):
    commit(repo, {"train.py": ""})
    assert recorded(repo, meanwhile=lambda: git(repo, "commit", "--allow-empty", "-m.")).git.changed
    assert recorded(repo, meanwhile=lambda: rewrite(repo / "train.py", "1")).git.changed


def test_a_broken_repository_costs_only_the_facts_about_git(repo):
    write(repo, {".git": "gitdir: nowhere"})
    found = gathered(repo, "train.py", "--lr", "1")
    assert found.troubles[0].startswith("could not record the run's code: git failed")
    assert found.config == {"lr": 1} and found.env.python_version


texts = st.lists(st.sampled_from(["a\n", "b\n", "\n", "c\r\n", "d", LINES]), max_size=12).map(
    "".join
)


@settings(max_examples=15)
@given(st.lists(st.tuples(texts, texts), min_size=8, max_size=8))
def test_git_applies_the_patch_between_any_two_texts(pairs):
    diff = b"".join(
        patch.make(f"f{n}", *(patch.FileVersion("100644", t.encode()) for t in pair), Redactor())[0]
        for n, pair in enumerate(pairs)
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, {f"f{n}": old for n, (old, _) in enumerate(pairs)} | {"diff": diff})
        git(folder, "apply", "--allow-empty", "diff")
        results = [(folder / f"f{n}").read_bytes().decode() for n in range(len(pairs))]
    assert results == [new for _, new in pairs]


def test_a_text_that_would_take_difflib_minutes_gets_a_patch_that_applies(tmp_path):
    old = "".join(f"{n % 101}\n" for n in range(5000))
    new = "".join(f"{n % 101}\n" if n % 2 else f"new {n}\n" for n in range(5000))
    versions = (patch.FileVersion("100644", text.encode()) for text in (old, new))
    diff = patch.make("f", *versions, Redactor())[0]
    assert b"\n-0\n-1\n-2\n" in diff  # where it gave up
    write(tmp_path, {"f": old, "diff": diff})
    git(tmp_path, "apply", "diff")
    assert (tmp_path / "f").read_text() == new
