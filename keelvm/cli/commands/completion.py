"""`keelvm completion`."""

import click
from click.shell_completion import get_completion_class

from ..output import write


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands and names in a shell.

    \b
    In ~/.bashrc:  eval "$(keelvm completion bash)"
    In ~/.zshrc:   eval "$(keelvm completion zsh)"
    For fish:      keelvm completion fish > ~/.config/fish/completions/keelvm.fish
    """
    kind = get_completion_class(shell)
    assert kind
    write(1, kind(ctx.find_root().command, {}, "keelvm", "_KEELVM_COMPLETE").source().encode())
