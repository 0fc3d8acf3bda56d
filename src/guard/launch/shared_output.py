"""Keeping the runs of a sweep from saving over each other."""

import ast
import os
import re
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from guard.command.arguments import named_values, parse_arguments
from guard.command.edit import with_options
from guard.command.frameworks import redirecting_recipe, uses_hydra
from guard.command.parse import parse_command, script_text
from guard.command.places import is_output_option
from guard.core.errors import UsageError
from guard.launch.overwrite_check import ASKS_FOR_OUTPUT
from guard.supervisor.job import Job, mentions

_ADVICE = "put {output_dir} in the script's arguments, or add --in-place to let them"
# An option that many scripts, such as timm's, make a subfolder of their output.
_NAMES_A_RUN = r"^-*(exp(eriment)?|run|job)?[-_]?(name|id|tag)$|^-*experiment$"
_SAVES = re.compile(r"save(_file|_model|_weights|_pretrained|_checkpoint|_state)?|ModelCheckpoint")


def with_own_output(job: Job) -> Job:
    """The job, sent to its own folder by --output-args or a recipe, unless it names one."""
    if any(map(_has_own_place, job.command)):
        return job
    options = job.settings.output_args or _recipe_options(job)
    return replace(job, command=with_options(job.command, job.cwd, options))


def _recipe_options(job: Job) -> list[str]:
    if any(is_output_option(*pair) for pair in _values_of(job.command)):
        return []
    recipe = redirecting_recipe(job.command, job.cwd)
    return list(recipe.output_args) if recipe else []


def check_outputs(commands: list[list[str]], cwd: Path) -> str | None:
    """Raise UsageError if the first command's script would save to one place in two of them.

    Returns a doubt, if guard cannot tell.
    """
    script = parse_command(commands[0]).script
    values = [_values_of(one) for one in commands if parse_command(one).script == script]
    counts = Counter(pair for pairs in values for pair in pairs)
    shared = {name: v for (name, v), count in counts.items() if count > 1 and not _has_own_place(v)}
    outputs = {name for name, value in counts if is_output_option(name, value)}
    text = script_text(commands[0], cwd)
    if len(values) == 1:
        return None
    if path := _fixed_path(text, {name for command in commands for name in _options_of(command)}):
        raise UsageError(f"each run would save to {path}, which the script chooses; {_ADVICE}")
    if name := min(outputs & shared.keys(), default=None):
        labels = (n for n, _ in counts if n not in shared and re.search(_NAMES_A_RUN, n))
        if label := min(labels, default=None):
            return (
                f"the runs share {shared[name]} ({name}). They save over each other, unless the "
                f"script keeps them apart by {label}."
            )
        raise UsageError(f"several runs would save to {shared[name]} ({name}); {_ADVICE}")
    if outputs or any(map(_has_own_place, commands[0])) or re.search(ASKS_FOR_OUTPUT, text):
        return None
    word = "hydra.run.dir={output_dir}" if uses_hydra(text) else "{output_dir}"
    return (
        f"guard cannot tell where the script saves. If its runs may share a path, put {word} in "
        "its arguments."
    )


def _has_own_place(word: str) -> bool:
    return mentions([word], "output_dir") or mentions([word], "run_id")


def _values_of(command: list[str]) -> set[tuple[str, str]]:
    named = named_values(parse_command(command).arguments)
    return {(name, os.path.normpath(value)) for name, value in named if value}


def _options_of(command: list[str]) -> list[str]:
    """Their names, as variables."""
    return [one.key for one in parse_arguments(parse_command(command).arguments) if one.name]


def _fixed_path(text: str, given: set[str]) -> str | None:
    """A path that the script saves to whatever the `given` options are, if its text has one."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = list(ast.walk(ast.parse(text)))
        if any(_name_of(node) in ("chdir", "hydra") for node in nodes):
            return None
        values, skipped = _constants(nodes, given), _switched_off(nodes, given)
        for node in (node for node in nodes if node not in skipped):
            if isinstance(node, ast.Call) and _SAVES.fullmatch(_name_of(node.func)):
                named = [k.value for k in node.keywords if re.fullmatch("f|.*path", k.arg or "")]
                for argument in (*node.args[:2], *named):
                    if path := _as_path(argument, values):
                        return path
    return None


def _switched_off(nodes: list[ast.AST], given: set[str]) -> set[ast.AST]:
    """What is under an `if args.NAME:` whose option is not given, and so may never run."""
    tests = (node for node in nodes if isinstance(node, ast.If))
    off = (n for n in tests if isinstance(n.test, ast.Attribute) and n.test.attr not in given)
    return {inner for node in off for statement in node.body for inner in ast.walk(statement)}


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _constants(nodes: list[ast.AST], given: set[str]) -> dict[str, ast.AST]:
    """The names that are bound only once, and as `.NAME` the defaults of options not `given`."""
    bound = [_name_of(n) for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    bound += [node.arg for node in nodes if isinstance(node, ast.arg)]
    values: dict[str, ast.AST] = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            if bound.count(target.id) == 1 and target.id not in given:
                values[target.id] = node.value
        elif isinstance(node, ast.Call) and _name_of(node.func) == "add_argument":
            flags = [str(one.value) for one in node.args if isinstance(one, ast.Constant)]
            name = max(flags, key=len, default="").lstrip("-").replace("-", "_")
            defaults = [keyword.value for keyword in node.keywords if keyword.arg == "default"]
            is_given = any(flag.lstrip("-").replace("-", "_") in given for flag in flags)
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
