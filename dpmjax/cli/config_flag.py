"""The flags `--config=FILE.py` and `--config.FIELD=VALUE`."""

import dataclasses
import runpy
from pathlib import Path

from absl import flags
from ml_collections import config_flags

from dpmjax.cli.command import Command
from dpmjax.errors import InputError
from dpmjax.learning.config import TrainConfig


def declare_config(command: Command, default: TrainConfig) -> None:
    """Declares the flags. The parsed settings are then `command.flags.config`."""
    # The file supplies the defaults that the fields' flags override, so it is read first.
    early = flags.FlagValues()
    flags.DEFINE_string("config", None, "", flag_values=early)
    # These fields also take values that are no text, so ml_collections makes no flags of them.
    named = {
        name: flags.DEFINE_string(f"config.{name}", None, "", flag_values=early)
        for name in ("features", "inference")
    }
    flags.DEFINE_alias("features", "config.features", flag_values=early)
    try:
        command.arguments = early(["dpmjax", *command.arguments], known_only=True)[1:]
    except flags.Error as error:
        raise InputError(f"{error} (see --help)") from error
    fields = [field.name for field in dataclasses.fields(TrainConfig)]
    for name in (argument.split("=")[0] for argument in command.arguments):
        if name.startswith("--config.") and name.removeprefix("--config.") not in fields:
            raise InputError(f"unknown flag {name}; the fields are {', '.join(fields)}")
    config = load_config(Path(early.config)) if early.config else dataclasses.replace(default)
    vars(config).update({name: flag.value for name, flag in named.items() if flag.present})
    command.flag(
        config_flags.DEFINE_config_dataclass,
        "config",
        config,
        "A Python file whose get_config() returns a TrainConfig. With or without it, "
        f"--config.FIELD=VALUE sets one of: {', '.join(fields)}.",
        sys_argv=["dpmjax", *command.arguments],
    )


def load_config(path: Path) -> TrainConfig:
    """Runs a config file, and returns what its `get_config` returns."""
    if not path.is_file():
        raise InputError(f"{path}: no such config file")
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        raise InputError(f"{path}: {type(error).__name__}: {error}") from error
    if not isinstance(config, TrainConfig):
        raise InputError(f"{path}: it must define get_config(), which returns a TrainConfig")
    return config
