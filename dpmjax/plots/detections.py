"""Draws detections on their photo."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dpmjax.detection.detections import Detections
from dpmjax.io.images import as_rgb

_COLOURS = ("#ff3b30", "#00c853", "#ffab00", "#d500f9", "#00b8d4", "#ff6d00")
_PART_COLOUR = (80, 200, 255, 170)


def draw_detections(image: np.ndarray, found: Detections, *, parts: bool = True) -> Image.Image:
    """Returns a copy of `image` with each object's box, label and score, and its finest parts."""
    picture = Image.fromarray(np.ascontiguousarray(as_rgb(image)))
    draw = ImageDraw.Draw(picture, "RGBA")
    line = max(round(max(picture.size) / 600), 1)
    font = ImageFont.load_default(size=13 * line)
    if parts:
        for boxes in found.parts:
            widths = boxes[:, 2] - boxes[:, 0]
            for box in boxes[widths < 1.5 * np.nanmin(widths, initial=np.inf)]:
                draw.rectangle(box.tolist(), outline=_PART_COLOUR, width=line)
    labels = sorted(set(found.labels))
    for row in reversed(range(len(found))):
        box, label = found.boxes[row].tolist(), found.labels[row]
        colour = _COLOURS[labels.index(label) % len(_COLOURS)]
        draw.rectangle(box, outline=colour, width=2 * line)
        caption = f" {label} {found.scores[row]:.2f} "
        corner = box[0], max(box[1] - 14 * line, 0)
        draw.rectangle(draw.textbbox(corner, caption, font), fill=colour)
        draw.text(corner, caption, "white", font)
    return picture
