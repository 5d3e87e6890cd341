"""Draws detections or labels on their photo."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dpmjax.detection.detections import Detections
from dpmjax.errors import InputError
from dpmjax.io.dataset import Box, Photo
from dpmjax.io.images import ImageLike, as_rgb

_COLOURS = ("#ff3b30", "#00c853", "#ffab00", "#d500f9", "#00b8d4", "#ff6d00")
_PART_COLOUR = (80, 200, 255, 170)


def draw_detections(image: ImageLike, found: Detections, *, parts: bool = True) -> Image.Image:
    """Returns a copy of `image` with each object's box, label and score, and its finest parts."""
    if not isinstance(found, Detections):
        raise InputError(f"expected an image and then its detections, not {type(found).__name__}")
    finest = []
    for boxes in found.parts if parts else ():
        widths = boxes[:, 2] - boxes[:, 0]
        finest += boxes[widths < 1.5 * np.nanmin(widths, initial=np.inf)].tolist()
    rows = zip(found.boxes.tolist(), found.labels, map("{:.2f}".format, found.scores), strict=True)
    return _with_boxes(image, list(rows)[::-1], finest)


def draw_labels(photo: Photo) -> Image.Image:
    """Returns a copy of a photo with each labelled box."""
    rows = [(box, label, "(difficult)" * difficult) for box, label, difficult in photo.objects]
    rows += [(each.box, each.label, "(crowd)") for each in photo.crowds]
    return _with_boxes(photo.read(), rows)


def _with_boxes(
    image: ImageLike, rows: Sequence[tuple[Box, str, str]], parts: Sequence[Box] = ()
) -> Image.Image:
    """Draws on a copy: thin boxes for `parts`, then each row's box with its class and a remark."""
    picture = Image.fromarray(np.ascontiguousarray(as_rgb(image)))
    draw, line = ImageDraw.Draw(picture, "RGBA"), max(round(max(picture.size) / 600), 1)
    for box in parts:
        draw.rectangle(box, outline=_PART_COLOUR, width=line)
    font = ImageFont.load_default(size=13 * line)
    labels = sorted({label for _, label, _ in rows})
    for box, label, remark in rows:
        colour = _COLOURS[labels.index(label) % len(_COLOURS)]
        draw.rectangle(box, outline=colour, width=2 * line)
        caption = f" {f'{label} {remark}'.strip()} "
        corner = box[0], max(box[1] - 14 * line, 0)
        draw.rectangle(draw.textbbox(corner, caption, font), fill=colour)
        draw.text(corner, caption, "white", font)
    return picture
