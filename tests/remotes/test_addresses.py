import pytest

from guard.core.errors import UsageError
from guard.runs.settings import Settings

from support.transfers import make_run


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.mark.parametrize(
    "url",
    [
        "sftp://me:hunter2@host/runs",
        "sftp://me:hun/ter2hunter2@host/runs",
        "s3://hunter2@bucket/runs",
        "S3://key:hunter2@bucket",
        "s3://bucket/runs?token=hunter2",
        "https://hunter2@host/runs",
        "me:hunter2@host/runs",
    ],
)
def test_a_remote_with_a_credential_is_refused_without_being_quoted(tmp_path, url):
    ways = [({"push": url}, ""), ({}, f'remote = "{url}"'), ({}, f'[remotes]\nlab = "{url}"')]
    for flags, text in ways:
        (tmp_path / "guard.toml").write_text(text)
        with pytest.raises(UsageError) as refusal:
            Settings(flags, tmp_path)
        assert "hunter2" not in str(refusal.value)


def test_no_command_records_or_repeats_a_password(project):
    url = "sftp://me:hunter2@127.0.0.1:1/runs"
    for words in (["exec", "--push", url, "true"], ["push", url], ["pull", url, "train"]):
        assert "hunter2" not in project.guard(*words, expect=2).stderr
    assert not project.runs_dir.exists()


def test_a_named_folder_is_relative_to_its_file_and_the_only_one_is_the_default(project):
    (project.path / ".git").mkdir()
    (project.path / "guard.toml").write_bytes(
        b'\xef\xbb\xbf[ Remotes ]\r\n\r\nnas = " ../nas "\r\n'
    )
    settings = Settings({}, project.write("deep/train.py").parent)
    assert settings.remote_address(settings.default_remote) == str(project.path.parent / "nas")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('push = "lab."', "no remote 'lab.'"),
        ('remotes = "s3://b"', r"write \[remotes\]"),
        ('[remotes]\nmax-ram = "8G"', r"goes above \[remotes\]"),
        ('[remotes.lab]\nurl = "s3://b"', "a URL or a folder"),
        ('[remotes]\nlab = "host:/runs"', "sftp://USER@HOST"),
        ('[remotes]\nlab = "gs://b"', "s3://BUCKET"),
    ],
)
def test_a_mistake_in_the_remotes_is_named(tmp_path, text, cause):
    (tmp_path / "guard.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        Settings({}, tmp_path)


def test_push_takes_several_runs_and_does_not_take_a_mistyped_remote_for_one(project):
    project.write("guard.toml", '[remotes]\nnas = "../nas"')
    ids = [make_run(project.runs_dir, name).id for name in ("first", "second")]
    assert "no remote 'naz'" in project.guard("push", "first", "naz", expect=2).stderr
    assert [pushed["run_id"] for pushed in project.json("push", "first", "second")] == ids
