"""Imports a star model of voc-release5.

Usage:   dpmjax convert FILE.mat --output=FILE.safetensors
Example: dpmjax convert VOC2007/car_final.mat --output=car.safetensors
"""

from absl import flags

from dpmjax.cli.command import Command, check_output
from dpmjax.io.model_file import load_model, save_model


def main(command: Command) -> None:
    """Runs the command."""
    command.flag(flags.DEFINE_string, "output", None, "The model file to write.")
    [source] = command.parse(required=["output"], positional="a .mat file")
    check_output(command.flags.output, ".safetensors")
    model = load_model(source)
    save_model(model, command.flags.output)
    print(f"{command.flags.output}: {model.label}, {len(model.components)} components")
