"""The tutorial's commands are run as the page gives them."""

import re
import subprocess

import pytest

from support.project import ROOT
from support.waiting import wait_for

TUTORIAL = ROOT / "docs/tutorial.md"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXIT_STATUS = "echo $?"


def code_blocks(language):
    return [body for kind, body in CODE_BLOCK.findall(TUTORIAL.read_text()) if kind == language]


def tutorial_commands():
    """Each `$ command` of the page, with the lines of output shown under it."""
    entries = re.split(r"^\$ ", "".join(code_blocks("console")), flags=re.MULTILINE)[1:]
    return [(entry.splitlines()[0], entry.splitlines()[1:]) for entry in entries]


class Terminal:
    """One command, typed into a shell in the project's folder."""

    def __init__(self, project, command, log):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                ["bash", "-c", command],
                cwd=project.path,
                env=project.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def shows(self, lines):
        """Whether the output has these lines in order, with `…` standing for any text."""
        patterns = (".*".join(map(re.escape, line.split("…"))) for line in lines)
        printed = iter(self.output().splitlines())
        return all(any(re.search(pattern, line) for line in printed) for pattern in patterns)

    def wait_until_it_shows(self, lines):
        wait_for(lambda: self.shows(lines) or self.process.poll() is not None)

    def exit_status(self):
        return self.process.wait(timeout=120)


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(project, tmp_path):
    (script,) = code_blocks("python")
    project.write("train.py", script)
    commands = tutorial_commands()
    following = [*commands[1:], ("", [])]
    training = None

    for number, (command, shown) in enumerate(commands):
        if command == EXIT_STATUS:
            continue
        terminal = Terminal(project, command, tmp_path / f"{number}.log")
        if shown[-1].startswith("step="):  # the page leaves it training, for a second terminal
            training = terminal
            terminal.wait_until_it_shows(shown)
            wait_for(lambda: project.status().get("checkpoint") and project.status()["metrics"])
        else:
            next_command, next_shown = following[number]
            expected = int(next_shown[0]) if next_command == EXIT_STATUS else 0
            assert terminal.exit_status() == expected, f"$ {command}\n{terminal.output()}"
        assert terminal.shows(shown), f"$ {command}\n{terminal.output()}"
        if command.startswith("guard stop"):
            assert training.exit_status() == 143, training.output()

    runs = {run["name"]: run for run in project.json("ls")}
    states = {name: run["state"] for name, run in runs.items()}
    assert states == {"demo": "interrupted", "leaky": "stopped", "demo-branch": "completed"}
    assert project.json("show", "leaky")["checkpoints"][-1]["state"] == "intact"
    steps = re.findall(r"^step=(\d+)", project.guard("logs", "demo").stdout, re.MULTILINE)
    assert steps == [str(step + 1) for step in range(len(steps))]  # none lost, and none repeated
