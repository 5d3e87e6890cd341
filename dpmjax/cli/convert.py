"""Imports a star model of voc-release5.

Usage:   dpmjax convert FILE.mat --output=FILE.safetensors
Example: dpmjax convert VOC2007/car_final.mat --output=car.safetensors
"""

from absl import flags

from dpmjax.cli.command import Command
from dpmjax.cli.outputs import MODEL
from dpmjax.io.model_file import model_bytes, read_model


def main(command: Command) -> None:
    """Runs the command."""
    command.flag(flags.DEFINE_string, "output", None, "The model file to write.")
    [source] = command.parse(required=["output"], positional="a .mat file")
    output = command.outputs.file(command.flags.output, MODEL)
    model = read_model(source)
    output.write(model_bytes(model))
    labels = ", ".join(model.labels)
    command.outputs.print(f"{output.path}: {labels}, {len(model.components)} components")
