"""Describes a model, and draws its filters and springs.

Usage:   dpmjax show M [--output=FILE.png]
Example: dpmjax show person --output=person.png
"""

from absl import flags

from dpmjax.cli.command import Command
from dpmjax.cli.outputs import PICTURE
from dpmjax.io.model_file import load_model
from dpmjax.models.families import Model, smallest_height
from dpmjax.models.star import Star
from dpmjax.notes import say
from dpmjax.plots.model import draw_model
from dpmjax.plots.saving import FIGURE_SUFFIXES, encode_figure


def main(command: Command) -> None:
    """Runs the command."""
    command.flag(flags.DEFINE_string, "output", None, "The picture to write: PNG, PDF or SVG.")
    [source] = command.parse(positional="a bundled model or a model file")
    path, kind = command.flags.output, PICTURE._replace(suffixes=FIGURE_SUFFIXES)
    output = command.outputs.file(path, kind) if path else None
    model = load_model(source)
    if output:
        output.write(encode_figure(draw_model(model), output.suffix))
        say(f"wrote {output.path}")
    command.outputs.print(
        f"{model.label}: method {model.method}, threshold {model.threshold:g}, "
        f"{model.levels_per_octave} levels an octave, from {smallest_height(model):g} pixels high"
    )
    command.outputs.print("\n".join(f"  {line}" for line in _structure(model)))


def _structure(model: Model) -> list[str]:
    """Describes each component."""
    sizes = ["{} cells high and {} wide".format(*each.shape) for each in model.geometries]
    if isinstance(model, Star):
        reach = "any distance" if model.reach is None else f"up to {model.reach} cells"
        parts = len(model.geometries[0].anchors)
        return [f"a root {size}, and {parts} parts that move {reach}" for size in sizes]
    mirrored = ", also mirrored" if model.mirror else ""
    return [
        f"{each.parts} filters, {size}, {each.links} links{mirrored}"
        for each, size in zip(model.geometries, sizes, strict=True)
    ]
