"""guard help: the help of any command."""

import click

from guard.core.errors import UsageError


@click.command("help")
@click.argument("names", metavar="[COMMAND]...", nargs=-1)
@click.pass_context
def show_help(ctx: click.Context, names: tuple[str, ...]) -> None:
    """Show the help of a command.

    \b
    Example:
      guard help queue cancel
    """
    click.echo(context_of(ctx.find_root(), names).get_help())


def context_of(ctx: click.Context, names: tuple[str, ...]) -> click.Context:
    """That of the subcommand with these names. Raises UsageError."""
    for name in names:
        group = ctx.command
        if not (command := isinstance(group, click.Group) and group.get_command(ctx, name)):
            see = ctx.command_path.replace("guard", "guard help", 1)
            raise UsageError(f"{ctx.command_path} has no command {name!r}; see {see}")
        ctx = click.Context(command, parent=ctx, info_name=name, **command.context_settings)
    return ctx
