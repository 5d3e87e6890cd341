"""Sentences on what was left out, guessed or mended, and messages on standard error."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

_NAMED = 3


class Note(str):
    """A sentence that counts some cases and names the first few. `cases` has them all."""

    summary: str
    cases: tuple[str, ...]


def note(template: str, cases: Iterable[object]) -> list[Note]:
    """Returns a note on `cases`, or none if there are none.

    In the template, `#` is their number, and `[is/are]` gives the singular and the plural.
    """
    if not (names := tuple(map(str, cases))):
        return []
    summary = counted(template, len(names))
    # Several boxes of one file would name it again and again.
    distinct = list(dict.fromkeys(names))
    more = "; ..." if len(distinct) > _NAMED else ""
    sentence = Note(f"{summary}: {'; '.join(distinct[:_NAMED])}{more}")
    sentence.summary, sentence.cases = summary, names
    return [sentence]


def counted(template: str, count: int) -> str:
    """Fills in a template such as "# box[/es] [is/are] small"."""
    words = re.sub(r"\[([\w ']*)/([\w ']*)\]", r"\1" if count == 1 else r"\2", template)
    return words.replace("#", str(count), 1)


class Notes:
    """Collects cases by their kind, which is a template for `note`."""

    def __init__(self) -> None:
        self._cases: dict[str, list[object]] = {}

    def add(self, template: str, *cases: object) -> None:
        """Counts some cases of one kind."""
        self._cases.setdefault(template, []).extend(cases)

    def extend(self, others: "Notes") -> None:
        """Counts all the cases of `others`."""
        for template, cases in others._cases.items():
            self.add(template, *cases)

    def __iter__(self) -> Iterator[Note]:
        return (each for kind, cases in self._cases.items() for each in note(kind, cases))


def say(*messages: object) -> None:
    """Prints lines that are not results. Work goes on if nobody reads them any more."""
    try:
        print("".join(f"{each}\n" for each in messages), end="", file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Discards what is written to a stream that failed, or Python would fail again on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
