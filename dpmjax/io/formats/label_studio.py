"""Reads Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the photo."""

import math
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED, Box
from dpmjax.io.labels import names, parsing
from dpmjax.io.labels.entries import Entry, Reading
from dpmjax.io.labels.parsing import number, records

Region = dict[str, Any]

_SEVERAL = "# photo[/s] [has/have] several annotations, of which the ground truth or last counts"


def read(path: Path) -> Reading:
    """Reads one file of tasks."""
    entries: dict[str, Entry] = {}
    for position, task in enumerate(records(parsing.read_json(path), "the file"), 1):
        name = _photo_name(task) or f"task {position}"
        entry = Entry(path, [name], fractions=True)
        with entry.reading():
            for region in _regions(task, entry):
                with entry.reading_box():
                    _add(entry, region)
        # JSON-MIN repeats a task for each of its annotations.
        if name in entries:
            entry.notes.add(_SEVERAL, entry)
        entries[name] = entry
    return Reading(str(path), list(entries.values()))


def _photo_name(task: dict[str, Any]) -> str | None:
    """Finds the photo's path in the address that one of the task's fields holds."""
    fields = task["data"] if isinstance(task.get("data"), dict) else task
    for address in (each for each in fields.values() if isinstance(each, str)):
        path = unquote((address.partition("?d=")[2] or address).partition("?")[0])
        if names.stem_of(path) != path:
            return path
    return None


def _regions(task: dict[str, Any], entry: Entry) -> list[Region]:
    """Returns a task's regions, each with the size of the photo and its labels among its fields."""
    if not isinstance(task.get("data"), dict):
        fields = list(filter(_is_regions, task.values()))
        if not fields and task.keys().isdisjoint({"annotation_id", "annotator"}):
            raise InputError("the task was never annotated")
        return [region for each in fields for region in each]
    annotations = records(task.get("annotations") or task.get("completions"), "annotations")
    if not (done := [each for each in annotations if not each.get("was_cancelled")]):
        raise InputError("the task was skipped or never annotated")
    if len(done) > 1:
        entry.notes.add(_SEVERAL, entry)
    chosen = max(reversed(done), key=lambda each: bool(each.get("ground_truth")))
    # A region's shape and its labels may be two results with one id.
    regions: dict[str, Region] = {}
    for position, result in enumerate(records(chosen.get("result"), "result")):
        if isinstance(result.get("value"), dict):
            key = str(result.get("id") or position)
            regions[key] = regions.get(key, {}) | result | result["value"]
    return [each for each in regions.values() if each.keys() & {"x", "points", "rle"}]


def _is_regions(field: Any) -> bool:
    if not isinstance(field, list) or not all(isinstance(each, dict) for each in field):
        return False
    return any("original_width" in each for each in field)


def _add(entry: Entry, region: Region) -> None:
    if "rle" in region:
        raise InputError("a brush's mask is not read: export it as COCO")
    if not region.keys() & {"height", "points", "radiusX"}:
        entry.skip_shape("key point")
        return
    entry.shape = parsing.stated_shape(region.get("original_height"), region.get("original_width"))
    named = (each for key, each in region.items() if key.endswith("labels") and each)
    labels = next(named, [UNNAMED])
    for label in labels if isinstance(labels, list) else [labels]:
        entry.add(_box(region, entry.shape), str(label))


def _box(region: Region, shape: tuple[int, int] | None) -> Box:
    """Returns the upright box around a region, in fractions."""
    if "points" in region:
        return parsing.hull([each / 100 for each in parsing.coordinates(region["points"])])
    degrees, ellipse = number(region.get("rotation") or 0, "a rotation"), "radiusX" in region
    if degrees and not shape:
        raise InputError("a turned region does not state the photo's size")
    # Only in pixels does a turn keep the right angles.
    height, width = shape or (1, 1)
    fields = ("x", "y", "radiusX", "radiusY") if ellipse else ("x", "y", "width", "height")
    x, y, across, down = (
        number(region.get(name), f"a region's {name}") * side / 100
        for name, side in zip(fields, 2 * (width, height), strict=True)
    )
    if not ellipse:  # A rectangle turns about its first corner, and an ellipse about its middle.
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = across / 2, down / 2
        x, y = x + across * cos - down * sin, y + across * sin + down * cos
    upright = x - across, y - down, x + across, y + down
    x1, y1, x2, y2 = parsing.around_turned(upright, degrees, ellipse=ellipse)
    return x1 / width, y1 / height, x2 / width, y2 / height
