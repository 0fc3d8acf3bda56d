import re

import click

from guard.cli.main import guard


def test_every_listed_command_loads_under_its_own_name():
    context = click.Context(guard)
    for name in guard.list_commands(context):
        command = guard.get_command(context, name)
        assert command.name == name
        assert "{RUN}" not in command.help


def test_help_gives_each_commands_own_default_name_and_picks():
    def help_of(name):
        command = guard.get_command(click.Context(guard), name)
        return " ".join(command.get_help(click.Context(command, terminal_width=200)).split())

    assert "[default: the script's name]" in help_of("exec")
    for name in ("branch", "replay"):
        assert f"[default: RUN's name with -{name} added]" in help_of(name)
    assert "best or snapshot" in help_of("eval")


def test_exec_imports_no_other_command_and_no_view(project):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = set(re.findall(r"\| +([\w.]+)$", project.guard("exec", "-h").stderr, re.MULTILINE))
    of_cli = {name.removeprefix("guard.cli.") for name in imported if "guard.cli." in name}
    assert of_cli == {"main", "exec", "common", "run_options"}
    assert not imported & {"guard.views", "rich", "numpy", "psutil"}


def test_help_gives_that_of_a_subcommand(project):
    assert (
        project.guard("help", "store", "add").stdout == project.guard("store", "add", "-h").stdout
    )
    assert "see guard help store" in project.guard("help", "store", "ad", expect=2).stderr
