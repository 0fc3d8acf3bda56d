import pytest

from guard.core.errors import UsageError
from guard.core.units import GIB
from guard.runs.settings import Settings


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("GUARD_RUNS_DIR", raising=False)


def test_flags_beat_the_project_which_beats_the_user_who_beats_the_defaults(project):
    project.write("../config/guard/config.toml", 'max-ram = "1G"\ntimeout = 1\ngrace = 1')
    project.write("guard.toml", 'max-ram = "2G"\ntimeout = 2')
    settings = Settings({"max-ram": "none"}, project.path)
    names = ["max-ram", "timeout", "grace", "gpu-pause-temp"]
    assert [settings.value(name) for name in names] == [None, 2, 1, 82]


def test_the_project_is_found_upward_within_its_repository_and_paths_follow_its_file(project):
    below = project.write("a/b/file").parent
    project.write("guard.toml", 'watch = "ckpt"\nruns-dir = "runs"')
    assert Settings({}, below).runs_dir == below / "guard-runs"
    (project.path / ".git").mkdir()
    settings = Settings({}, below)
    assert settings.absolute(settings.watch) == [str(project.path / "ckpt")]
    assert Settings({}, below).runs_dir == project.path / "runs"


@pytest.mark.parametrize(
    "saved",
    [
        b'\xef\xbb\xbfmax-ram = "8G"\r\n\r\nwait = true\r\n',
        b'  MAX_RAM\t=\t"8 gb "  # why\nWait = "Yes"',
        b"--max-ram='8GiB'\nwait=true",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(project, saved):
    (project.path / "guard.toml").write_bytes(saved)
    settings = Settings({}, project.path)
    assert (settings.max_ram, settings.wait) == (8 * GIB, True)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (b'max-rom = "8G"', "did you mean 'max-ram'"),
        (b"max-ram = 8", "max-ram: '8' has no unit"),
        (b"max-ram = 8G", 'line 1.*max-ram = "8G"'),
        (b'max-ram = "1G"\nmax_ram = "2G"', "set twice"),
        (b'[limits]\nmax-ram = "8G"', r"not under \[limits\]"),
        (b"timeout = [1, 2]", "one value"),
        (b"timeout = 0", "write none"),
        ('max-ram = "8G"'.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name_and_cause(project, saved, words):
    (project.path / "guard.toml").write_bytes(saved)
    with pytest.raises(UsageError, match=f"guard.toml.*{words}"):
        Settings({}, project.path)


@pytest.mark.parametrize("key", ["runs-dir", "watch", "python", "name", "push", "resume-args"])
def test_a_nul_in_a_value_is_refused(project, key):
    project.write("guard.toml", f'{key} = "~a\\u0000/b"')
    with pytest.raises(UsageError, match=f"{key}: the value has a NUL"):
        Settings({}, project.path)


@pytest.mark.parametrize("flags", [{}, {"runs-dir": "guard-runs/below"}])
def test_a_runs_folder_that_is_a_loop_of_links_is_refused(project, flags):
    project.runs_dir.symlink_to("guard-runs")
    with pytest.raises(UsageError, match="loop of symbolic links"):
        _ = Settings(flags, project.path).runs_dir


def test_a_mirror_inside_the_runs_folder_is_refused(project):
    with pytest.raises(UsageError, match="inside the runs folder"):
        Settings({"push": "guard-runs/backup"}, project.path)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a." * 200_000 + "a = 1", "more than 32 parts"),
        ("x = " + "{a = " * 5000, "nested too deeply"),
        (f"resume-args = '{'a' * 40_000}'", "more than 32,768 characters"),
        ("max-ram = 0x" + "f" * 5000, "too large"),
        ("a" * 500_000 + " = 1", "unknown setting"),
    ],
    ids=range(5),
)
def test_a_file_that_would_be_slow_to_read_is_refused_in_a_line(project, text, limit):
    project.write("guard.toml", text)
    with pytest.raises(UsageError, match=limit) as refused:
        Settings({}, project.path)
    assert len(str(refused.value)) < 500
