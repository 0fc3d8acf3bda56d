import pytest

from guard.core.errors import GuardError, UsageError
from guard.runs.lookup import find_run
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.writer import RunWriter

IDS = ["20260101-000000__a__nogit", "20260102-000000__a__nogit", "20260201-000000__b__nogit"]


@pytest.fixture
def runs_dir(tmp_path):
    for run_id in IDS:
        (tmp_path / run_id).mkdir()
        started_at, name, _ = run_id.split("__")
        RunWriter(RunFolder(tmp_path / run_id)).write_manifest(
            Manifest(
                run_id=run_id, name=name, state="failed", command=[], cwd="", started_at=started_at
            )
        )
    return tmp_path


def test_a_run_is_an_id_a_prefix_a_name_a_folder_or_the_newest(runs_dir):
    references = [IDS[0], "202602", "a", str(runs_dir / IDS[0]), None]
    found = [find_run(runs_dir, reference).id for reference in references]
    assert found == [IDS[0], IDS[2], IDS[1], IDS[0], IDS[2]]


def test_an_ambiguous_or_unknown_run_is_refused(runs_dir):
    with pytest.raises(UsageError, match=f"{IDS[0]}, {IDS[1]}"):
        find_run(runs_dir, "202601")
    with pytest.raises(GuardError, match="no run 'c'"):
        find_run(runs_dir, "c")


@pytest.mark.parametrize("command", [["store", "add", "file"], ["ls"], ["stop", "loop"]])
def test_a_loop_of_links_gets_one_line(project, command):
    project.write("file", "text")
    (project.path / "loop").symlink_to("loop")
    said = project.guard(*command, "--runs-dir", "loop", expect=1).stderr
    assert said.count("\n") == 1
