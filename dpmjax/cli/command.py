"""What all commands share: flags of their own, help, and one message for each failure."""

import contextlib
import io
import signal
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import flags

from dpmjax.cli.cache import compilation_cache
from dpmjax.cli.outputs import Outputs
from dpmjax.errors import InputError
from dpmjax.notes import say, silence


class Unfinished(Exception):
    """Ends a command that has already named what failed. Its arguments are last words."""


class Command:
    """One run of a command.

    Attributes:
        doc: Its help: a summary, the usage and an example.
        flags: Its own flags.
        outputs: Where its results go.
        way_on: What to tell the user if it is stopped now.
        contexts: What stays entered until it ends.
    """

    def __init__(self, doc: str | None, arguments: Sequence[str]) -> None:
        self.doc, self.arguments = doc or "", list(arguments)
        self.flags = flags.FlagValues()
        self.outputs, self.way_on = Outputs(), "run the same command again"
        self.once_parsed: list[Callable[[], None]] = []
        self.contexts = contextlib.ExitStack()
        self._declared: list[str] = []

    def flag(
        self, define: Callable[..., Any], name: str, default: Any, *rest: Any, **more: Any
    ) -> None:
        """Declares a flag with one of absl's `DEFINE` functions."""
        define(name, default, *rest, flag_values=self.flags, **more)
        self._declared.append(name)

    def parse(
        self, *, required: Sequence[str] = (), positional: str | None = None, many: bool = False
    ) -> list[str]:
        """Parses the arguments, and returns those that are not flags.

        Args:
            required: The flags that need a value.
            positional: What the other arguments are, if at least one is needed. Else none may be.
            many: Whether there may be more than one of them.
        """
        if {"--help", "-h"} & set(self.arguments):
            print(self._help())
            raise SystemExit(0)
        try:
            rest = self.flags(["dpmjax", *self.arguments])[1:]
        except flags.Error as error:
            raise InputError(f"{error} (see --help)") from error
        for name in required:
            if not self.flags[name].value:
                raise InputError(f"--{name} is required (see --help)")
        if positional and not rest:
            raise InputError(f"name {positional} (see --help)")
        if not many and (surplus := rest[bool(positional) :]):
            raise InputError(f"unexpected argument {surplus[0]!r} (see --help)")
        for action in self.once_parsed:
            action()
        return rest

    def _help(self) -> str:
        lines = [self.doc.strip(), "", "Flags:"]
        for flag in (self.flags[name] for name in self._declared):
            shown = flag.default not in (None, False, []) and flag.name != "config"
            default = f" Default: {flag.default_as_str}." if shown else ""
            lines += [
                f"  --{flag.name}",
                textwrap.indent(textwrap.fill(flag.help + default, 88), " " * 6),
            ]
        return "\n".join(lines)


def run(main: Callable[[Command], None], command: Command) -> int:
    """Runs a command's `main`, and returns the process's exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with compilation_cache(), _stoppable(), command.contexts:
            # Pillow's warnings about huge or damaged files would repeat our own message.
            warnings.filterwarnings("ignore", module="PIL")
            main(command)
            sys.stdout.flush()
    except Unfinished as unfinished:
        say(*unfinished.args)
        return 1
    except InputError as error:
        complain(error)
        return 1
    except MemoryError:
        complain(f"out of memory: {command.way_on}")
        return 1
    except KeyboardInterrupt as interrupt:
        # The signal may have left any object half made, and its finaliser would print a traceback.
        sys.unraisablehook = lambda _: None
        complain(f"stopped: {command.way_on}")
        return 128 + (interrupt.args or [signal.SIGINT])[0]
    except OSError as error:
        if not error.filename:
            with contextlib.suppress(OSError):
                silence(sys.stdout)
        cause = f"{error.filename or 'standard output'}: {error.strerror or error}"
        complain(f"{cause}: {command.way_on}")
        return 141 if isinstance(error, BrokenPipeError) else 1
    return 0


def complain(error: object) -> None:
    """Prints an error."""
    say(f"dpmjax: {error}")


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Makes `kill`, or a scheduler's time limit, act as Ctrl-C does."""

    def stop(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield
