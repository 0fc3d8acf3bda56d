import sys

import pytest

from guard.core.errors import StartError
from guard.provenance.interpreter import choose_python, python_of


@pytest.fixture
def pythons(tmp_path, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "system/bin"))
    found = {}
    for name in ("system", ".venv", "conda", "active", "with space"):
        path = tmp_path / name / "bin/python"
        path.parent.mkdir(parents=True)
        path.symlink_to(sys.executable)
        found[name] = str(path)
    return found


def test_the_most_deliberate_choice_of_interpreter_wins(tmp_path, pythons, monkeypatch):
    cwd = tmp_path / "src"
    assert choose_python(None, cwd) == pythons["system"]
    (tmp_path / ".git").mkdir()
    assert choose_python(None, cwd) == pythons[".venv"]
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    assert choose_python(None, cwd) == pythons[".venv"]
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "work")
    assert choose_python(None, cwd) == pythons["conda"]
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "active"))
    assert choose_python(None, cwd) == pythons["active"]
    assert choose_python("python", cwd) == pythons["system"]
    assert choose_python(".venv", tmp_path) == pythons[".venv"]
    assert choose_python("conda/bin/python", tmp_path) == pythons["conda"]


@pytest.mark.parametrize(("flag", "exit_code"), [("nope", 127), ("system/bin", 127), ("./a", 126)])
def test_an_interpreter_that_cannot_run_fails_as_in_a_shell(tmp_path, pythons, flag, exit_code):
    (tmp_path / "a").touch()
    with pytest.raises(StartError, match=f"--python {flag}") as caught:
        choose_python(flag, tmp_path)
    assert caught.value.exit_code == exit_code


def test_a_command_has_the_interpreter_that_it_or_its_launcher_names(tmp_path, pythons):
    for name, text in {
        "torchrun": f"#!{pythons['conda']}\n",
        "accelerate": f'#!/bin/sh\n\'\'\'exec\' "{pythons["with space"]}" "$0" "$@"\n',
        "yolo": "#!/usr/bin/env python\n",
    }.items():
        (tmp_path / "system/bin" / name).write_text(text)
        (tmp_path / "system/bin" / name).chmod(0o755)
    for line, environment in {
        "active/bin/python -m train": "active",
        "nice -n 5 torchrun --nproc_per_node 2 t.py": "conda",
        "accelerate launch t.py": "with space",
        "yolo train": "system",
        "uv run python t.py": ".venv",
        "bash train.sh": ".venv",
        "conda run -n other python t.py": None,
    }.items():
        assert python_of(line.split(), tmp_path) == pythons.get(environment), line
