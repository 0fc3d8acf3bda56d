import json
import os

import pytest

from guard.core import jsonio
from guard.core.atomic import replacing


def test_a_failed_replacement_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), replacing(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyError
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_json_is_strict_and_keeps_names_that_are_not_utf8():
    name = os.fsdecode(b"caf\xe9 \xc3\xa9")
    data = jsonio.encode({name: [float("nan"), -float("inf"), 1.5]})
    expected = {name: ["NaN", "-Infinity", 1.5]}
    assert json.loads(data.decode()) == jsonio.decode(data, dict) == expected


def test_a_line_cut_short_costs_only_itself(tmp_path):
    path = tmp_path / "lines.jsonl"
    path.write_text('{"a": 1}\n{"a": 2')
    assert list(jsonio.read_lines(path, dict)) == [{"a": 1}]
    jsonio.append_line(path, {"a": 3})
    assert list(jsonio.read_lines(path, dict)) == [{"a": 1}, {"a": 3}]
