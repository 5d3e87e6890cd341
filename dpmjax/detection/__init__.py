"""From pixels to labelled boxes."""

from dpmjax.detection.boxes import clip_boxes
from dpmjax.detection.suppression import suppress

__all__ = ["clip_boxes", "suppress"]
