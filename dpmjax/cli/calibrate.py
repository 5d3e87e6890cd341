"""Learns cascade thresholds, probabilities and the default method, into a copy of a model.

Use photos that the model was not trained on: those score too high.

Usage:   dpmjax calibrate --data=PATH --model=M --output=FILE.safetensors [flags]
Example: dpmjax calibrate --data=street.xml --model=person --output=street.safetensors
"""

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command, check_output
from dpmjax.io.layouts import TRAINING_SPLITS
from dpmjax.io.model_file import load_model, save_model
from dpmjax.learning.calibration import calibrate


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, TRAINING_SPLITS)
    command.flag(flags.DEFINE_string, "model", None, shared_flags.MODEL_HELP)
    command.flag(
        flags.DEFINE_string, "label", None, "The data's name for the class, if it differs."
    )
    command.flag(
        flags.DEFINE_integer,
        "codewords",
        None,
        "Also learn a codebook of this size for the bounds. The bundled one has 256.",
    )
    command.flag(flags.DEFINE_string, "output", None, "The model file to write.")
    shared_flags.declare_hosts(command)
    command.parse(required=["data", "model", "output"])
    given = command.flags
    check_output(given.output, ".safetensors")
    model = load_model(given.model)
    data = shared_flags.dataset(command, TRAINING_SPLITS)
    model = calibrate(model, data, label=given.label, codewords=given.codewords)
    save_model(model, given.output)
    print(f"{given.output}: default method {model.method}")
