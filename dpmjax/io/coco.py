"""Reads COCO's JSON: lists of images, categories and annotations, joined by their ids."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from dpmjax.errors import InputError
from dpmjax.io.dataset import (
    UNNAMED,
    Dataset,
    Labelled,
    Photo,
    Splits,
    checked_box,
    class_name,
    flag,
    number,
    stated_shape,
)
from dpmjax.io.files import entries, naming, read_annotation
from dpmjax.io.pictures import Pictures

_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff")


def splits(path: Path) -> Splits:
    """Returns `path` if it is a JSON file, or else those in it or in its `annotations`."""
    inside = entries(path)
    files = (
        [path]
        if path.is_file()
        else [*inside.values(), *entries(inside.get("annotations", path)).values()]
    )
    files = [file for file in dict.fromkeys(files) if file.suffix.lower() == ".json"]
    if path.is_dir():
        files = [
            file for file in files if not file.name.startswith(_OTHER_TASKS) and holds_labels(file)
        ]
    return {_split_name(file): partial(_read, file) for file in files}


def holds_labels(file: Path) -> bool:
    """Tells a COCO file from the settings and results beside it, without parsing a huge one."""
    with file.open("rb") as stream:
        start = stream.read(2**20).replace(b"\0", b"")
    return bool(re.search(rb'"(images|annotations)"\s*:\s*\[', start))


def _split_name(file: Path) -> str:
    return re.sub(r"^(instances|annotations|image_info)[_-]", "", file.stem.lower())


def _read(path: Path, images: Path | None) -> Dataset:
    with naming(path):
        try:
            content = json.loads(read_annotation(path))
        except RecursionError as error:
            raise InputError("its JSON is nested too deeply") from error
        except ValueError as error:
            raise InputError(f"not valid JSON ({error})") from error
        if not isinstance(content, dict) or "images" not in content:
            raise InputError('not COCO\'s annotations: there is no list of "images"')
        pictures = Pictures.near(path.parent, images, [_split_name(path)])
        categories = _by_id(content, "categories")
        listed = _by_id(content, "images")
        objects: dict[str, tuple[list, list]] = {key: ([], []) for key in listed}
        for record in _records(content, "annotations"):
            if (image := _key(record.get("image_id"))) not in listed:
                raise InputError(f"an annotation has image_id {image}, which no image has")
            crowd = flag(_text(record.get("iscrowd")), "iscrowd")
            objects[image][crowd].append(_object(record, categories))
        photos = (
            Photo(
                pictures.find(str(record.get("file_name") or "")),
                tuple(objects[key][0]),
                stated_shape(_text(record.get("height")), _text(record.get("width"))),
                exhaustive="annotations" in content,
                crowds=tuple(objects[key][1]),
                coco_id=record["id"],
            )
            for key, record in listed.items()
        )
        ids = tuple((class_name(_name(each)), each["id"]) for each in categories.values())
        return Dataset(tuple(photos), str(path), coco_ids=ids)


def _object(record: dict[str, Any], categories: dict[str, dict]) -> Labelled:
    category = _key(record.get("category_id"))
    if categories and category not in categories:
        raise InputError(f"an annotation has category_id {category}, which no category has")
    if not isinstance(bbox := record.get("bbox"), list) or len(bbox) != 4:
        raise InputError(f"annotation {record.get('id')} has no bbox of four numbers")
    x, y, width, height = (number(_text(value), "a number in a bbox") for value in bbox)
    # CVAT keeps its flags among the attributes.
    attributes = record.get("attributes") if isinstance(record.get("attributes"), dict) else {}
    fields = record | (attributes or {})
    ignored = any(flag(_text(fields.get(name)), name) for name in ("ignore", "difficult"))
    label = (
        _name(categories[category]) if categories else UNNAMED if category == "None" else category
    )
    return Labelled(checked_box(x, y, x + width, y + height), label, ignored)


def _records(content: dict[str, Any], name: str) -> list[dict[str, Any]]:
    records = content.get(name) or []
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise InputError(f'"{name}" must be a list of objects')
    return records


def _by_id(content: dict[str, Any], name: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for record in _records(content, name):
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


def _text(value: Any) -> str | None:
    return None if value is None else str(value)
