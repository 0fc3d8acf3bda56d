"""Keeping the runs of a sweep from saving over each other."""

import ast
import os
import re
import warnings
from contextlib import suppress

from msgspec.structs import replace

from guard.command.arguments import named_values
from guard.command.edit import with_options
from guard.command.frameworks import recipe_for
from guard.command.parse import parse_command, script_text
from guard.command.places import is_output_option
from guard.core.errors import UsageError
from guard.launch.overwrite_check import ASKS_FOR_OUTPUT
from guard.supervisor.job import Job, mentions

_ADVICE = "put {output_dir} in the script's arguments, or add --in-place to let them"
_SAVES = re.compile(r"save(_file|_model|_weights|_pretrained|_checkpoint|_state)?|ModelCheckpoint")


def kept_apart(jobs: list[Job]) -> tuple[list[Job], str | None]:
    """The jobs, each sent to its own folder if guard knows how; and a doubt, if it has one.

    Raises UsageError if two of them would save to one place.
    """
    first = jobs[0]
    text = script_text(first.command, first.cwd)
    if not any(map(_has_own_place, first.command)) and (options := _output_options(jobs, text)):
        return [replace(j, command=with_options(j.command, j.cwd, options)) for j in jobs], None
    places = [_output_arguments(job) for job in jobs]
    if places[0] and len(set(places)) < len(jobs) and not _names_own_place(first):
        name, value = next(one for one in places if places.count(one) > 1)[0]
        raise UsageError(f"several runs would save to {value} ({name}); {_ADVICE}")
    if path := _fixed_path(text, {name for job in jobs for name in _options_of(job)}):
        raise UsageError(f"each run would save to {path}, which the script chooses; {_ADVICE}")
    if places[0] or any(map(_has_own_place, first.command)) or re.search(ASKS_FOR_OUTPUT, text):
        return jobs, None
    return jobs, (
        "guard cannot tell where the script saves. If all runs save to one path, put {output_dir} "
        "in its arguments."
    )


def _has_own_place(word: str) -> bool:
    return mentions([word], "output_dir") or mentions([word], "run_id")


def _names_own_place(job: Job) -> bool:
    return any(_has_own_place(value) for _, value in _output_arguments(job))


def _output_options(jobs: list[Job], text: str) -> list[str]:
    """--output-args; or the framework's, unless the user has named a folder."""
    first = jobs[0]
    if first.settings.output_args:
        return first.settings.output_args
    recipe = recipe_for(first.command, first.cwd)
    is_known = recipe and re.search(recipe.output_args_pattern, text)
    return list(recipe.output_args) if recipe and is_known and not _output_arguments(first) else []


def _output_arguments(job: Job) -> tuple[tuple[str, str], ...]:
    named = named_values(parse_command(job.command).arguments)
    return tuple((k, os.path.normpath(v)) for k, v in named if v and is_output_option(k, v))


def _options_of(job: Job) -> list[str]:
    words = parse_command(job.command).arguments
    return [word.partition("=")[0] for word in words if word.startswith("-")]


def _fixed_path(text: str, given: set[str]) -> str | None:
    """A path that the script saves to whatever the `given` options are, if its text has one."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = list(ast.walk(ast.parse(text)))
        if any(_name_of(node) in ("chdir", "hydra") for node in nodes):
            return None
        values = _constants(nodes, given)
        for node in nodes:
            if isinstance(node, ast.Call) and _SAVES.fullmatch(_name_of(node.func)):
                named = [k.value for k in node.keywords if re.fullmatch("f|.*path", k.arg or "")]
                for argument in (*node.args[:2], *named):
                    if path := _as_path(argument, values):
                        return path
    return None


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _constants(nodes: list[ast.AST], given: set[str]) -> dict[str, ast.AST]:
    """The names that are bound only once, and as `.NAME` the defaults of options not `given`."""
    bound = [_name_of(n) for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    bound += [node.arg for node in nodes if isinstance(node, ast.arg)]
    values: dict[str, ast.AST] = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            if bound.count(target.id) == 1:
                values[target.id] = node.value
        elif isinstance(node, ast.Call) and _name_of(node.func) == "add_argument":
            flags = [str(one.value) for one in node.args if isinstance(one, ast.Constant)]
            name = max(flags, key=len, default="").lstrip("-").replace("-", "_")
            defaults = [keyword.value for keyword in node.keywords if keyword.arg == "default"]
            is_given = any(flag.startswith(one) for flag in flags for one in given)
            if defaults and not is_given and name not in bound:
                values[f".{name}"] = defaults[0]
    return values


def _as_path(node: ast.AST, values: dict[str, ast.AST]) -> str | None:
    """The expression's value, if it joins constants into a path. A counter in it may stay `{}`."""
    parts: list[ast.expr]
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name) if name in values:
            return _as_path(values[name], values)
        case ast.Attribute(attr=name) if f".{name}" in values:
            return _as_path(values[f".{name}"], values)
        case ast.FormattedValue(value=inner):
            is_counter = re.fullmatch(r"(global_)?step|epoch|it(er)?(_num)?", _name_of(inner))
            return f"{{{_name_of(inner)}}}" if is_counter else _as_path(inner, values)
        case ast.JoinedStr(values=parts):
            separator = ""
        case ast.BinOp(left=left, op=ast.Div() | ast.Add() as operator, right=right):
            parts, separator = [left, right], "/" if isinstance(operator, ast.Div) else ""
        case ast.Call(func=function, args=parts) if _name_of(function) in ("join", "Path", "str"):
            separator = "/"
        case _:
            return None
    pieces = [_as_path(part, values) for part in parts]
    return None if None in pieces else separator.join(filter(None, pieces))
