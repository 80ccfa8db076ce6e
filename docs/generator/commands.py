"""Commands.

`rerank-harness COMMAND --help` prints the same options.
"""

from argparse import Action, ArgumentParser, _HelpAction, _SubParsersAction
from collections.abc import Iterator

from docs.generator.common import format_table
from harness.cli.arguments import build_parser


def iter_blocks() -> Iterator[str]:
    yield from _iter_command_blocks("rerank-harness", build_parser())


def _iter_command_blocks(name: str, parser: ArgumentParser) -> Iterator[str]:
    yield f"## `{name}`"
    yield from (_format_sentence(text) for text in (parser.description, parser.epilog) if text)
    # argparse has no public interface for listing a parser's arguments.
    arguments = [a for a in parser._actions if not isinstance(a, _HelpAction | _SubParsersAction)]
    rows = [
        (f"`{_format_argument(action)}`", "yes" if action.required else "", action.help or "")
        for action in arguments
    ]
    yield format_table(("Argument", "Required", "Meaning"), rows)
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for command, subparser in action.choices.items():
                yield from _iter_command_blocks(f"{name} {command}", subparser)


def _format_sentence(text: str) -> str:
    return text[0].upper() + text[1:] + ("" if text.endswith("?") else ".")


def _format_argument(action: Action) -> str:
    value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
    suffix = {0: "", "+": f"{value} ..."}.get(action.nargs, value)
    return f"{', '.join(action.option_strings)} {suffix}".strip()
