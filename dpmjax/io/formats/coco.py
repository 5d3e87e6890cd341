"""Reads COCO's JSON: lists of images, categories and annotations, joined by their ids."""

from pathlib import Path
from typing import Any

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED, Box, class_name
from dpmjax.io.labels import parsing
from dpmjax.io.labels.entries import Entry, Reading, Splits
from dpmjax.io.labels.grouping import file_for_each_split
from dpmjax.io.labels.inventory import Inventory
from dpmjax.io.labels.parsing import flag, number, records

_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff")


def splits(inventory: Inventory, files: list[Path]) -> Splits:
    """Makes a split of each file, but for those of COCO's other tasks."""
    detection = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
    return file_for_each_split(inventory, detection or files, _read)


def _read(path: Path) -> Reading:
    content = parsing.read_json(path)
    if not isinstance(content, dict) or "images" not in content:
        raise InputError('not COCO\'s annotations: there is no list of "images"')
    categories = _by_id(content, "categories")
    entries = {}
    for key, record in _by_id(content, "images").items():
        name = str(record.get("file_name") or record.get("coco_url") or f"image {key}")
        entries[key] = entry = Entry(path, [name], coco_id=record["id"])
        entry.exhaustive = "annotations" in content
        with entry.reading():
            entry.shape = parsing.stated_shape(record.get("height"), record.get("width"))
    ids = tuple((class_name(_name(each)), each["id"]) for each in categories.values())
    reading = Reading(str(path), list(entries.values()), coco_ids=ids)
    annotations = records(content.get("annotations"), "annotations")
    strays = []
    for record in annotations:
        if (image := _key(record.get("image_id"))) in entries:
            with entries[image].reading_box():
                _add(entries[image], record, categories)
        else:
            strays.append(f"an annotation has image_id {image}, which no image has")
    if strays and len(strays) == len(annotations):
        raise InputError(strays[0])
    reading.notes.add("# box[/es] [is/are] of no listed photo, and left out", *strays)
    return reading


def _add(entry: Entry, record: dict[str, Any], categories: dict[str, dict]) -> None:
    # CVAT keeps its flags and a box's rotation among the attributes.
    attributes = record["attributes"] if isinstance(record.get("attributes"), dict) else {}
    fields, label = record | attributes, _label(entry, record.get("category_id"), categories)
    box = parsing.around_turned(_box(record), number(attributes.get("rotation") or 0, "rotation"))
    crowd = flag(record.get("iscrowd"), "iscrowd")
    if crowd and "occluded" in attributes and isinstance(record.get("segmentation"), dict):
        crowd = False
        template = "# mask[/s] [is/are] taken as objects, although CVAT marks every mask iscrowd"
        entry.notes.add(template, entry)
    ignored = any(flag(fields.get(name), name) for name in ("ignore", "difficult"))
    entry.add(box, label, difficult=ignored, crowd=crowd)


def _box(record: dict[str, Any]) -> Box:
    bbox, outline = record.get("bbox"), record.get("segmentation")
    if (not bbox or bbox == [0] * 4) and outline and isinstance(outline, list):
        return parsing.hull(parsing.coordinates(outline))
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError(f"annotation {record.get('id')} has no bbox of four numbers")
    x, y, width, height = (number(value, "a number in a bbox") for value in bbox)
    return x, y, x + width, y + height


def _label(entry: Entry, identifier: Any, categories: dict[str, dict]) -> str:
    if not categories:
        return UNNAMED if identifier is None else _key(identifier)
    if identifier is None and len(categories) == 1:
        entry.notes.add("# box[/es] [has/have] no category, and take[s/] the only one", entry)
        return _name(*categories.values())
    if (key := _key(identifier)) not in categories:
        raise InputError(f"an annotation has category_id {key}, which no category has")
    return _name(categories[key])


def _by_id(content: dict[str, Any], name: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for record in records(content.get(name), name):
        if not isinstance(record.get("id"), int | float | str):
            raise InputError(f'one of its "{name}" has no id')
        if found.setdefault(_key(record["id"]), record) != record:
            raise InputError(f'two of its "{name}" have the id {record["id"]}')
    return found


def _name(category: dict[str, Any]) -> str:
    return str(category.get("name") or category["id"])


def _key(identifier: Any) -> str:
    """Makes 7, 7.0 and "7" the same id."""
    return str(identifier).removesuffix(".0") if isinstance(identifier, float) else str(identifier)
