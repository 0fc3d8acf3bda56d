"""A command's output as a terminal of some width is sent it."""

import re

import pexpect

from support.project import GUARD


def spawn(project, *args, columns=80, **env):
    inherited = {k: v for k, v in project.env.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
    return pexpect.spawn(
        GUARD,
        list(args),
        cwd=project.path,
        env=inherited | {"TERM": "xterm"} | env,
        dimensions=(50, columns),
        encoding="utf-8",
        timeout=60,
    )


def on_terminal(project, *args, **options):
    with spawn(project, *args, **options) as child:
        return child.read()


def uncoloured_lines(output):
    return re.sub(r"\x1b\[\d+m", "", output).splitlines()
