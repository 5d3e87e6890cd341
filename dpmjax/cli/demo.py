"""Finds the face in a bundled photo, prints it, and draws it.

Usage:   dpmjax demo [--output=FILE.png]
Example: dpmjax demo --output=face.png
"""

from absl import flags

from dpmjax.cli.command import Command, check_output, say
from dpmjax.detection.detector import detect
from dpmjax.io.images import IMAGE_SUFFIXES, sample_image, write_image
from dpmjax.io.model_file import load_model
from dpmjax.plots.detections import draw_detections


def main(command: Command) -> None:
    """Runs the command."""
    command.flag(flags.DEFINE_string, "output", "dpmjax-demo.png", "The picture to write.")
    command.parse(required=["output"])
    check_output(command.flags.output, ".png", *IMAGE_SUFFIXES)
    image = sample_image("astronaut")
    found = detect(load_model("face"), image)
    for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
        print(f"{label}  score {score:.2f}  box {[round(edge) for edge in box.tolist()]}")
    write_image(command.flags.output, draw_detections(image, found))
    say(f"wrote {command.flags.output}")
    say("To find people in your own photo: dpmjax detect PHOTO --draw=out")
