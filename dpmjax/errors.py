"""The error that bad input raises."""

from collections.abc import Mapping


class InputError(ValueError):
    """A file, array or setting cannot be used. The message names it and the cause."""


def enforce(rules: Mapping[str, object], preamble: str) -> None:
    """Raises an error for the first rule, given in words, whose value is false."""
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{preamble} {rule}")
