"""Describes a model, and draws its filters and springs.

Usage:   dpmjax show M [--output=FILE.png]
Example: dpmjax show person --output=person.png
"""

from absl import flags

from dpmjax.cli.command import Command
from dpmjax.cli.outputs import PICTURE
from dpmjax.detection.settings import sizes_sought
from dpmjax.features.networks.network import Network
from dpmjax.io.model_file import read_model
from dpmjax.models.model import Model
from dpmjax.notes import say
from dpmjax.plots.model import draw_model
from dpmjax.plots.saving import FIGURE_SUFFIXES, encode_figure


def main(command: Command) -> None:
    """Runs the command."""
    command.flag(flags.DEFINE_string, "output", None, "The picture to write: PNG, PDF or SVG.")
    [source] = command.parse(positional="a bundled model or a model file")
    path, kind = command.flags.output, PICTURE._replace(suffixes=FIGURE_SUFFIXES)
    output = command.outputs.file(path, kind) if path else None
    model = read_model(source)
    if output:
        output.write(encode_figure(draw_model(model), output.suffix))
        say(f"wrote {output.path}")
    for each in model.split():
        least = "" if model.pooled else f", from {each.smallest_height:g} pixels high"
        command.outputs.print(
            f"{each.label}: method {each.method}, threshold {each.threshold:g}, "
            f"{each.levels_per_octave} levels an octave{least}"
        )
        command.outputs.print("\n".join(f"  {line}" for line in _structure(each)))
    command.outputs.print(f"features: {model.features.name}, {model.channels} channels")
    if isinstance(model.features, Network):
        cells, weights = model.features.map_cells, model.features.source
        command.outputs.print(f"  a map of about {cells} cells, from the weights {weights}")
        command.outputs.print(f"  {sizes_sought(model.split()[0]).rpartition(': ')[2]}")


def _structure(model: Model) -> list[str]:
    """Describes each component."""
    sizes = ["{} cells high and {} wide".format(*each.shape) for each in model.geometries]
    if model.family == "star":
        reach = "any distance" if model.reach is None else f"up to {model.reach} cells"
        parts = len(model.geometries[0].anchors)
        return [f"a root {size}, and {parts} parts that move {reach}" for size in sizes]
    mirrored = ", also mirrored" if model.mirror else ""
    return [
        f"{each.filter_count} filters, {size}, {each.links} links{mirrored}"
        for each, size in zip(model.geometries, sizes, strict=True)
    ]
