"""Trains a detector for every class, or for some, and writes WORKDIR/model.safetensors.

Usage:   dpmjax train --data=PATH --workdir=DIR [flags]
Example: dpmjax train --data=chess --workdir=runs/chess --features=dinov2
"""

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command
from dpmjax.cli.config_flag import declare_config
from dpmjax.features.kinds import FEATURES
from dpmjax.io.dataset import class_name
from dpmjax.io.layouts import TRAINING_SPLITS
from dpmjax.io.model_file import MODEL_FILE, load_model
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.workdir import train_in


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, TRAINING_SPLITS)
    command.flag(flags.DEFINE_string, "label", None, "The classes, joined by commas. Default: all.")
    about = "An earlier model, to which these photos or classes are added."
    command.flag(flags.DEFINE_string, "init", None, about)
    command.flag(flags.DEFINE_string, "workdir", None, "The folder for the model and its records.")
    features = (
        f"What the filters look at: {', '.join(FEATURES)}. The last two are pretrained networks, "
        "which are downloaded once. Default: HOG, with colour if that helps."
    )
    command.flag(flags.DEFINE_string, "features", None, features)
    declare_config(command, TrainConfig())
    shared_flags.declare_kernels(command)
    shared_flags.declare_weights(command)
    shared_flags.declare_hosts(command)
    command.parse(required=["data", "workdir"])
    given = command.flags
    folder = command.outputs.folder(given.workdir)
    given.config.check()
    init = load_model(given.init) if given.init else None
    data = shared_flags.dataset(command, TRAINING_SPLITS)
    command.way_on = "the same command goes on after the last finished round"
    label = given.label
    if label is not None and "," in label and class_name(label) not in data.labels:
        label = [each for each in label.split(",") if each.strip()] or label
    train_in(folder, data, label, given.config, init)
    print(folder / MODEL_FILE)
