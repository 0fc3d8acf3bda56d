import shutil
import subprocess
import sys

import pytest

from support.project import ROOT


@pytest.mark.slow
def test_an_install_from_git_runs_a_script_outside_the_checkout_without_torch(project, tmp_path):
    """pip builds the wheel from the URL, so this tries both."""
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
        subprocess.run([*git, *command], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", f"git+file://{source}"], check=True)
    shutil.rmtree(source)
    assert not [*venv.glob("lib/*/site-packages/torch*")]

    project.write("train.py", "import torch; torch.save({'step': 3}, 'last.pt')")
    for command in (["exec", "train.py"], ["verify"], ["store", "add", "last.pt"], ["--help"]):
        subprocess.run(
            [venv / "bin/guard", *command], cwd=project.path, env=project.env, check=True
        )
    manifest = project.manifest()
    assert manifest["warnings"] == []
    assert manifest["env"]["torch_version"].startswith("2.")
    assert [(c["step"], c["state"]) for c in manifest["checkpoints"]] == [(3, "intact")]
