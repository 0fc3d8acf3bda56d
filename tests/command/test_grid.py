import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.command.grid import combinations, with_params
from guard.core.errors import UsageError

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)


def values(text):
    return [params["k"] for params in combinations([f"k={text}"])]


def test_the_last_key_changes_fastest():
    found = combinations(["lr=1e-3,3e-4", " --seed = 0 , 1 "])
    assert [" ".join(params.values()) for params in found] == [
        *("1e-3 0", "1e-3 1", "3e-4 0", "3e-4 1")
    ]
    assert combinations([]) == [{}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b,it's", ["a b", "it's"]),
        ('"a,b",c', ["a,b", "c"]),
        ("'a, \"b\"', ''", ['a, "b"', ""]),
        (r"a\,b,C:\x", ["a,b", r"C:\x"]),
        ('[64,64],[8,(1,2)],{"a":1,"b":2}', ["[64,64]", "[8,(1,2)]", '{"a":1,"b":2}']),
        ("a=1,-1", ["a=1", "-1"]),
    ],
)
def test_a_value_may_hold_spaces_commas_and_quotes(text, expected):
    assert values(text) == expected


@given(st.lists(TEXT, min_size=1, max_size=3, unique=True))
def test_any_text_can_be_given_in_quotes(texts):
    assert values(",".join('"' + text.replace('"', '""') + '"' for text in texts)) == texts


@pytest.mark.parametrize(
    ("grids", "words"),
    [
        (["=1,2"], "takes KEY=VALUE"),
        (["lr"], "takes KEY=VALUE"),
        (["lr="], "is empty"),
        (["lr=1,,2"], "is empty"),
        (["lr=1,1"], "value is given twice"),
        (["batch-size=1", "batch_size=2"], "given twice"),
        (['k="a,b'], "quote is not closed"),
        (["k=[1,2"], "bracket is not closed"),
        (["run_id=1"], "choose another key"),
        ([f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghijkl"], "the most is 10,000"),
    ],
)
def test_a_bad_grid_is_refused(grids, words):
    with pytest.raises(UsageError, match=words):
        combinations(grids)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train.py", "train.py --lr 0.1 --shift=-1e-3"),
        ("train.py --lr 5 --amp", "train.py --lr 0.1 --amp --shift=-1e-3"),
        ("t.py opt.lr={lr} d={shift}/{x} y=${lr}", "t.py opt.lr=0.1 d=-1e-3/{x} y=${lr}"),
    ],
)
def test_a_value_takes_its_placeholder_or_is_added(command, expected):
    found = with_params(command.split(), Path(), {"lr": "0.1", "shift": "-1e-3"})
    assert found == expected.split()


@given(TEXT, st.sampled_from(["{k}", '"{k}"', "'{k}'"]))
def test_a_value_stays_one_word_of_a_shell_line(text, place):
    command = with_params(["sh", "-c", f"printf '<%s>' {place}"], Path(), {"k": text})
    assert subprocess.check_output(command) == f"<{text}>".encode(), shlex.join(command)
