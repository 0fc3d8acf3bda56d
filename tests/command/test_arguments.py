import shlex

import pytest

from guard.command.arguments import named_values, parse_options
from guard.command.parse import parse_command
from guard.command.places import mentioned_paths


@pytest.mark.parametrize(
    ("line", "groups"),
    [
        ("data --ids 1 2 --amp", ["data", "--ids 1 2", "--amp"]),
        ("--lr=1 data --shift -1", ["--lr=1", "data", "--shift -1"]),
        ("--resume epoch=3.ckpt +lr=1 data", ["--resume epoch=3.ckpt", "+lr=1", "data"]),
        ("--amp -- data", ["--amp", "-- data"]),
    ],
)
def test_a_flag_is_grouped_with_its_values(line, groups):
    options = parse_options(line.split())
    assert [" ".join(argument.word for argument in option) for option in options] == groups


def test_a_path_with_an_equals_sign_is_not_a_pair():
    words = ["--out", "runs/lr=0.1", "--amp", "log=a", "--dir=b=c", "d"]
    expected = [("--out", "runs/lr=0.1"), ("log", "a"), ("--dir", "b=c"), ("", "d")]
    assert list(named_values(words)) == expected


@pytest.mark.parametrize(
    "line",
    [
        "ksh -c 'python t.py --lr 1'",
        "setsid accelerate-launch --num_processes 2 t.py --lr 1",
        "srun -N 2 hatch run python -X dev t.py --lr 1",
    ],
)
def test_the_script_is_found_behind_shells_and_launchers(line):
    invocation = parse_command(shlex.split(line))
    assert (invocation.script, invocation.arguments) == ("t.py", ["--lr", "1"])


@pytest.mark.parametrize(
    ("argument", "path"),
    [
        ("--cfg-options=work_dir=/data/x", "/data/x"),
        ("+trainer/logger.save_dir=/data/x", "/data/x"),
        ("--trainer/out=/data/x", "/data/x"),
        ("lr=0.1/m.pt", "/project/lr=0.1/m.pt"),
        ("runs/lr=0.1", "/project/runs/lr=0.1"),
    ],
)
def test_a_path_is_seen_before_or_after_any_equals_sign(argument, path):
    assert path in mentioned_paths(["train.py", argument], "/project")
