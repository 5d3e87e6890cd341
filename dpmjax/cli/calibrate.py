"""Learns cascade thresholds, probabilities and the default method, into a copy of a model.

The cascade needs no labels. The rest is learned only from photos that did not train the model.

Usage:   dpmjax calibrate --data=PATH --model=M --output=FILE.safetensors [flags]
Example: dpmjax calibrate --data=street.xml --model=person --output=street.safetensors
"""

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command
from dpmjax.cli.outputs import MODEL
from dpmjax.io.layouts import CALIBRATION_SPLITS
from dpmjax.io.model_file import load_model, model_bytes
from dpmjax.learning.calibration import calibrate
from dpmjax.learning.holdout import calibration_split


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, ["val", "unseen photos of train"])
    command.flag(flags.DEFINE_string, "model", None, shared_flags.MODEL_HELP)
    command.flag(
        flags.DEFINE_string, "label", None, "The data's name for the class, if it differs."
    )
    command.flag(
        flags.DEFINE_integer,
        "codewords",
        None,
        "Also learn a codebook of this size for the bounds. By default it has 256.",
    )
    command.flag(flags.DEFINE_string, "output", None, "The model file to write.")
    shared_flags.declare_kernels(command)
    shared_flags.declare_hosts(command)
    command.parse(required=["data", "model", "output"])
    given = command.flags
    output = command.outputs.file(given.output, MODEL)
    model = load_model(given.model)
    data = shared_flags.dataset(command, CALIBRATION_SPLITS, quiet=True)
    if not given.split:
        data = calibration_split(model, data, given.label)
    model = calibrate(model, data, label=given.label, codewords=given.codewords)
    output.write(model_bytes(model))
    methods = ", ".join(each.method for each in model.classes)
    command.outputs.print(f"{given.output}: default method {methods}")
