import hashlib
import sys

import pytest

from support.provenance import commit, files_holding, git


def test_exec_records_where_a_run_came_from(project):
    sha = commit(project.path, {"train.py": "", "c.yaml": "lr: 3e-4\nseed: 1\n", "d.csv": "1,2\n"})
    project.guard("exec", "--input", "d.csv", "train.py", "--config", "c.yaml", "--seed", "7")
    manifest = project.manifest()
    assert (manifest["git_sha"], manifest["git_dirty"]) == (sha, False)
    assert (manifest["config"]["lr"], manifest["seed"]) == (0.0003, 7)
    assert manifest["env"]["python"] == f"{sys.prefix}/bin/python"
    assert manifest["env"]["torch_version"].startswith("2.")
    assert manifest["inputs"][1]["sha256"] == hashlib.sha256(b"1,2\n").hexdigest()
    assert git(project.path, "status", "--porcelain") == ""


def test_the_script_gets_its_secrets_and_the_run_folder_does_not(project):
    commit(project.path, {"c.yaml": "password: from-config-1\n"})
    project.write("train.py", "import sys\nAPI_KEY = 'from-source-2'\nprint(sys.argv[3])\n")
    project.env["WANDB_API_KEY"] = "from-environment-3"
    project.guard("exec", "train.py", "c.yaml", "--hub_token", "from-command-4")
    assert project.manifest()["git_dirty"] is True
    for secret in ("from-config-1", "from-source-2", "from-environment-3"):
        assert files_holding(secret, project.latest) == []
    assert files_holding("from-command-4", project.latest) == ["output.log"]


@pytest.mark.slow
def test_secrets_in_a_traceback_stay_out_of_what_a_later_shell_publishes(project, tmp_path):
    project.write("c.yaml", "wandb:\n  key: made-up-config-1\n")
    project.write(".env", "SERVICE_PASSWORD=made-up-dotenv-2\n")
    script = """
        import os, sys
        words = [open(name).read().replace("=", " ").split()[-1] for name in ("c.yaml", ".env")]
        raise KeyError(*words, os.environ["MY_TOKEN"], sys.argv[3])
    """
    project.write("train.py", script)
    command = ("exec", "train.py", "c.yaml", "--password", "made-up-word-3")
    project.guard(*command, env=project.env | {"MY_TOKEN": "made-up-variable-4"}, expect=1)
    assert "KeyError" in project.manifest()["reason"]["message"]
    assert files_holding("made-up", project.latest) == ["output.log"]
    (project.path / ".env").unlink()

    report = project.guard("report", "-o", "-").stdout
    assert "Traceback" in report
    assert "made-up" not in report
    project.guard("push", tmp_path / "remote")
    project.guard("pull", tmp_path / "remote", "--runs-dir", tmp_path / "there")
    assert "Traceback" in (tmp_path / "there/latest/output.log").read_text()
    assert files_holding("made-up", tmp_path / "there") == []
