"""What all commands share: flags of their own, help, and one message for each failure."""

import io
import os
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from dpmjax.errors import InputError
from dpmjax.io.coco import holds_labels
from dpmjax.program_cache import keep_programs_in


class Command:
    """The flags of one command. `doc` is its help: a summary, the usage and an example."""

    def __init__(self, doc: str | None, arguments: Sequence[str]) -> None:
        self.doc, self.arguments = doc or "", list(arguments)
        self.flags = flags.FlagValues()
        self.once_parsed: list[Callable[[], None]] = []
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


def run(action: Callable[[], int | None]) -> int:
    """Runs a command's action, and returns the process's exit status."""
    _cache_compilations()
    # Pillow's warnings about huge or damaged files would repeat our own message.
    warnings.filterwarnings("ignore", module="PIL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = action() or 0
        sys.stdout.flush()
        return status
    except InputError as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def say(message: object) -> None:
    """Prints a message, which is not a result."""
    print(message, file=sys.stderr)


def complain(error: InputError) -> None:
    """Prints an error."""
    say(f"dpmjax: {error}")


def check_output(path: str | None, *suffixes: str) -> None:
    """Refuses, before any long work, an output that is unwritable or a file of another kind."""
    if not path:
        return
    target = Path(path)
    if os.path.isdir(target):
        raise InputError(f"{path}: it is a folder; name a file that ends in {suffixes[0]}")
    if os.path.isfile(target) and target.suffix.lower() not in suffixes and target.stat().st_size:
        raise InputError(f"{path}: it exists and is not a {suffixes[0]} file, so it is left alone")
    if os.path.isfile(target) and target.suffix.lower() == ".json" and holds_labels(target):
        raise InputError(f"{path}: it holds a data set's labels, so it is left alone")
    if not os.path.exists(target):
        check_folder(target.parent)


def check_folder(path: str | Path) -> None:
    """Refuses a folder for results that could not be made or written to."""
    nearest = next(p for p in (Path(path), *Path(path).absolute().parents) if os.path.exists(p))
    if not nearest.is_dir():
        raise InputError(f"{nearest}: it is a file, but a folder is needed there")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest}: no permission to write there")


def _cache_compilations() -> None:
    """Keeps compiled programs between runs. The folder is private, since they are code."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpmjax"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except (OSError, RuntimeError):
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if jax.config.values["jax_enable_compilation_cache"]:
            keep_programs_in(folder)
