r"""Trains a detector for one class, and writes WORKDIR/model.safetensors.

Usage:   dpmjax train --data=PATH --label=NAME --workdir=DIR [flags]
Example: dpmjax train --data=INRIAPerson --label=person --workdir=runs/person \
             --config=configs/inria.py --config.rounds=3
"""

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command
from dpmjax.cli.config_flag import declare_config
from dpmjax.features.kinds import FEATURES
from dpmjax.io.layouts import TRAINING_SPLITS
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.workdir import MODEL_FILE, train_in


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, TRAINING_SPLITS)
    command.flag(flags.DEFINE_string, "label", None, "The class to detect.")
    command.flag(flags.DEFINE_string, "workdir", None, "The folder for the model and its records.")
    features = f"What the filters look at: {', '.join(FEATURES)}. The same as --config.features."
    command.flag(flags.DEFINE_string, "features", None, features)
    declare_config(command, TrainConfig())
    shared_flags.declare_kernels(command)
    shared_flags.declare_hosts(command)
    command.parse(required=["data", "label", "workdir"])
    given = command.flags
    folder = command.outputs.folder(given.workdir)
    given.config.check()
    data = shared_flags.dataset(command, TRAINING_SPLITS)
    command.way_on = "the same command goes on after the last finished round"
    train_in(folder, data, given.label, given.config)
    print(folder / MODEL_FILE)
