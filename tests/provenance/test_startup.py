import os
import shlex
import subprocess
import sys

import pytest

from guard.core.errors import UsageError
from guard.provenance.startup import StartupFacts

from support.provenance import commit, git, write


def commit_seen(folder):
    return StartupFacts(["train.py"], folder, configs=[], inputs=[]).commit


def test_the_commit_is_read_from_any_kind_of_checkout(tmp_path):
    main = tmp_path / "main"
    main.mkdir()
    assert commit_seen(main) is None
    git(main, "init", "-q", "-b", "main")
    assert commit_seen(main) is None
    first = commit(main, {"src/a.py": ""})
    assert commit_seen(main / "src") == first
    git(main, "worktree", "add", "-q", "-b", "side/main", "../tree")
    second = commit(tmp_path / "tree", {"b.py": ""})
    git(main, "pack-refs", "--all")
    assert (commit_seen(main), commit_seen(tmp_path / "tree")) == (first, second)
    git(main, "-c", "protocol.file.allow=always", "submodule", "add", "-q", "../tree", "sub")
    assert commit_seen(main / "sub") == second
    git(main, "checkout", "-q", "--detach")
    assert commit_seen(main) == first


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("t.py --config a.yaml", ["a.yaml"]),
        ("t.py --config=a.yaml b.TOML", ["a.yaml", "b.TOML"]),
        ("t.py model=a.yaml --base a.yaml,b.TOML", ["a.yaml", "b.TOML"]),
        ("t.py @args.txt --cfg settings", ["args.txt", "settings"]),
        ("python t.py config/gpt2.py", ["config/gpt2.py"]),
        ("t.py --config-name small", ["conf/small.yaml"]),
        ("bash -c 'cd . && python t.py -c a.yaml; echo b.TOML'", ["a.yaml"]),
        ("t.py --train_file d.json --out a.yaml args.txt --config missing.yaml", []),
        ("t.py --config pipe.yaml ~nobody-of-this-name/a.yaml", []),
    ],
)
def test_configs_are_found_however_they_are_named(tmp_path, line, found):
    names = "t.py a.yaml b.TOML args.txt settings config/gpt2.py conf/small.yaml d.json"
    write(tmp_path, {name: name for name in names.split()})
    os.mkfifo(tmp_path / "pipe.yaml")
    request = StartupFacts(shlex.split(line), tmp_path, configs=[], inputs=[]).request(None)
    assert [file.data.decode() for file in request.configs] == found


@pytest.mark.parametrize(
    ("configs", "inputs", "message"),
    [
        (["a.yaml"], [], "--config a.yaml: no such file"),
        (["."], [], "--config .: not a regular file"),
        ([], ["data"], "--input data: no such file or folder"),
        ([], [""], "--input : no such file or folder"),
    ],
)
def test_a_bad_config_or_input_is_refused_before_the_start(tmp_path, configs, inputs, message):
    with pytest.raises(UsageError, match=message):
        StartupFacts(["train.py"], tmp_path, configs=configs, inputs=inputs)


def test_opening_imports_nothing_slow(tmp_path):
    script = """
import pathlib, sys, guard.runs.records
before = set(sys.modules)
from guard.provenance import interpreter, startup
command = "t.py --hub_token abc --tokenizer=gpt2 --name task-1 data=s3://bucket/a".split()
startup.StartupFacts(command, pathlib.Path.cwd(), configs=[], inputs=[])
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    ).split()
    assert [name for name in loaded if not name.startswith("guard.") or "patterns" in name] == []
