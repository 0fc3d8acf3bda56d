import os

from guard.watch.walk import SkipList, Walk


def create(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def files(top, walk=None, skip_list=None, **options):
    entries = (walk or Walk([str(top)])).files(skip_list or SkipList(top / "runs"), **options)
    return [os.path.relpath(entry.path, top) for entry in entries]


def test_hidden_folders_environments_and_runs_are_skipped(tmp_path):
    create(tmp_path, ".git/a", "e/pyvenv.cfg", "lib/site-packages/a", "guard-runs/a", "out/a")
    create(tmp_path, "copied/20260101-000000__train__nogit/a")
    assert files(tmp_path) == ["out/a"]


def test_predicates_adjust_the_skip_list_and_stop_at_a_folder(tmp_path):
    create(tmp_path, ".ckpt/a", "samples/a", "step-1/a")
    skip_list = SkipList(
        tmp_path / "runs",
        also=lambda folder: folder.endswith("/samples"),
        except_hidden=lambda folder: folder.endswith("/.ckpt"),
    )
    found = files(tmp_path, skip_list=skip_list, is_leaf=lambda path: path.endswith("/step-1"))
    assert found == ["step-1", ".ckpt/a"]


def test_links_are_followed_once_and_never_upwards(tmp_path):
    create(tmp_path, "far/a", "beside", "top/b")
    for name, target in (("one", "far"), ("two", "far"), ("up", ".")):
        (tmp_path / "top" / name).symlink_to(tmp_path / target)
    assert files(tmp_path / "top", follow_links=True) == ["b", "../far/a"]


def test_the_budget_is_spent_on_the_nearest_entries(tmp_path):
    create(tmp_path, "near", *(f"data/deep/{number}" for number in range(50)))
    found = files(tmp_path, Walk([str(tmp_path)], budget=10))
    assert (found[0], len(found)) == ("near", 8)  # the two folders cost one each
