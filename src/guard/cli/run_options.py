"""The settings of a run, as the options of a command."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

import click

from guard.runs.options import OPTIONS, Option
from guard.runs.settings import Typed


class RunCommand(click.Command):
    """A command that takes the settings as well as its own options, and lists them by section."""

    def __init__(self, *args: Any, without: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = {o: _as_click(o) for o in OPTIONS.values() if o.name not in without}
        self._own = [param for param in self.params if isinstance(param, click.Option)]
        self.params += self._settings.values()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        by_section = groupby(self._settings, key=lambda option: option.section)
        sections: list[tuple[str, list[click.Option]]] = [("Options", self._own)]
        sections += [(title, [self._settings[o] for o in options]) for title, options in by_section]
        for title, params in sections:
            if rows := [row for param in params if (row := param.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl([(f"{flag:22}", text) for flag, text in rows])


def given_flags(parameters: dict[str, Any]) -> dict[str, Typed]:
    """Those of a RunCommand's parameters that are settings and were given, by name."""
    flags: dict[str, Typed] = {}
    for name in OPTIONS:
        value = parameters.get(name.replace("-", "_"))
        if value not in (None, (), False):
            flags[name] = list(value) if isinstance(value, tuple) else str(value)
    return flags


def _as_click(option: Option) -> click.Option:
    if option.metavar is None:
        return click.Option([f"--{option.name}"], is_flag=True, help=option.help)
    default = f"  [default: {option.default}]" if option.default else ""
    return click.Option(
        [f"--{option.name}"],
        metavar=option.metavar,
        multiple=option.many,
        help=option.help + default,
    )
