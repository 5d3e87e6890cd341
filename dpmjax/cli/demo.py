"""Finds the face in a bundled photo, prints it, and draws it.

Usage:   dpmjax demo [--output=FILE.png] [flags]
Example: dpmjax demo --output=face.png
"""

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command
from dpmjax.cli.outputs import PICTURE
from dpmjax.detection.detector import detect
from dpmjax.io.drawings import encode_drawing
from dpmjax.io.images import sample_image
from dpmjax.notes import say
from dpmjax.plots.detections import draw_detections


def main(command: Command) -> None:
    """Runs the command."""
    command.flag(flags.DEFINE_string, "output", "dpmjax-demo.png", "The picture to write.")
    command.flag(flags.DEFINE_string, "model", "face", shared_flags.MODEL_HELP)
    shared_flags.declare_kernels(command)
    command.parse(required=["output", "model"])
    output = command.outputs.file(command.flags.output, PICTURE)
    image = sample_image("astronaut")
    found = detect(command.flags.model, image)
    output.write(encode_drawing(draw_detections(image, found), output.suffix))
    for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
        edges = [round(edge) for edge in box.tolist()]
        command.outputs.print(f"{label}  score {score:.2f}  box {edges}")
    say(f"wrote {output.path}")
    say("To find people in your own photo: dpmjax detect PHOTO --draw=out")
