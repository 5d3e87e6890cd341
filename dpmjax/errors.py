"""The error that bad input raises."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, get_args

_KINDS: dict[type, tuple[str, Any]] = {
    bool: ("True or False", bool | Integral),
    int: ("a whole number", Integral),
    float: ("a number", Real),
    str: ("text", str),
}


class InputError(ValueError):
    """A file, array or setting cannot be used. The message names it and the cause."""


class Unlearnable(InputError):
    """One class cannot be trained on its boxes. Others may well be."""


def check_types(values: Mapping[str, Any], types: Mapping[str, Any], prefix: str = "") -> None:
    """Raises an error for the first value that is not of its annotated type, or like it."""
    for name, given in values.items():
        kind, *others = get_args(types[name]) or [types[name]]
        words, accepted = _KINDS[kind]
        value = given.item() if getattr(given, "shape", None) == () else given
        fits = isinstance(value, accepted) and (kind is bool or not isinstance(value, bool))
        if not fits and not (others and value is None):
            raise InputError(f"{prefix}{name} must be {words}, not {given!r}")


def enforce(rules: Mapping[str, object], preamble: str) -> None:
    """Raises an error for the first rule, given in words, whose value is false."""
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{preamble} {rule}")
