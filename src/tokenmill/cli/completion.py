"""Print a script that completes tokenmill's commands and options in your shell.

example:
  eval "$(tokenmill completion bash)"
"""

import argparse

from tokenmill.cli import COMMANDS, make_parser
from tokenmill.cli.arguments import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "tcsh"], help="the shell that will read the script")


def _complete_paths(parser: argparse.ArgumentParser, files: object) -> None:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _complete_paths(command, files)
        elif action.nargs != 0 and not action.choices:
            action.complete = files  # type: ignore[attr-defined]


def run(shell: str) -> None:
    import shtab

    parser = make_parser(list(COMMANDS))
    _complete_paths(parser, shtab.FILE)
    print(shtab.complete(parser, shell))
