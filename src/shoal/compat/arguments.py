"""Reading another tool's flags by the rules of argparse, as that tool does."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from shoal.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, tool: str, operands: str, description: str) -> None:
        super().__init__(
            prog=f"shoal {tool}",
            usage=f"%(prog)s [options] {operands}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        # An abbreviation of a flag's two spellings is not ambiguous.
        return list(
            {found[0]: found for found in super()._get_option_tuples(option_string)}.values()
        )

    def _parse_optional(self, arg_string: str) -> Any:
        try:
            return super()._parse_optional(arg_string)
        except (UsageError, argparse.ArgumentError):
            return None  # Perhaps a flag of the program's, which only looks like two of the tool's.


def explained(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def converted(text: str) -> Any:
        try:
            return convert(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return converted


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text.strip()[:12]) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return convert


def command_in(words: list[str], parser: Parser) -> tuple[str, ...]:
    command = words[words[:1] == ["--"] :]
    if not command:
        parser.error("no command given")
    if command[0].startswith("-"):
        parser.error(f"{command[0]} is ambiguous, or not one of this command's flags")
    return tuple(command)
