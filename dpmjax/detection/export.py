"""Detections as text, in dpmjax's JSON and in the formats of VOC and COCO."""

import collections
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from dpmjax.detection.detections import Detections
from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.layouts import other_split

ROW_FIELDS = frozenset({"image", "label", "score", "box", "parts"})
COCO_FIELDS = frozenset({"image_id", "category_id", "bbox", "score"})
_VOC_LINES = re.compile(rb"(?:[^\n]+? -?\d+\.\d{6}(?: -?\d+\.\d\d){4}\n)*+")


def json_rows(image: str, found: Detections) -> list[str]:
    """Returns one JSON object for each detection in an image."""

    def rounded(values: np.ndarray) -> list:
        return np.round(values.astype(float), 2).tolist()

    return [
        json.dumps(
            {
                "image": image,
                "label": str(label),
                "score": round(float(score), 6),
                **({} if np.isnan(chance) else {"probability": round(float(chance), 6)}),
                "box": rounded(box),
                "parts": rounded(parts[~np.isnan(parts[:, 0])]),
            }
        )
        for label, score, chance, box, parts in zip(
            found.labels, found.scores, found.probabilities, found.boxes, found.parts, strict=True
        )
    ]


def json_list(rows: list[str]) -> str:
    """Joins JSON objects into a list with one on each line."""
    return "[\n" + ",\n".join(rows) + "\n]\n" if rows else "[]\n"


def is_json_list(path: Path, fields: frozenset[str]) -> bool:
    """Tells whether `json_list` wrote a file, of rows with these fields, and nobody added any."""
    with path.open("rb") as file:
        if (first := file.readline(4)) != b"[\n":
            return first == b"[]\n" and not file.read(1)
        try:
            rows = (json.loads(line.removesuffix(b",\n")) for line in file if line != b"]\n")
            return all(row.keys() - {"probability"} == fields for row in rows)
        except (ValueError, AttributeError, RecursionError):
            return False


def photo_ids(data: Dataset) -> list[str]:
    """Names each photo without its ending, and with its folders where that would be ambiguous."""
    ids = [photo.voc_id or photo.path.stem for photo in data.photos]
    paths = [photo.path.absolute() for photo in data.photos]
    # Only its ending tells a photo from a twin in the same folder.
    twins = collections.Counter(path.with_suffix("") for path in paths)
    paths = [path if twins[path.with_suffix("")] > 1 else path.with_suffix("") for path in paths]
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        counts = collections.Counter(ids)
        ids = [
            name if counts[name] == 1 else "/".join(path.parts[-length:])
            for name, path in zip(ids, paths, strict=True)
        ]
    return ids


def voc_results_name(split: str, label: str) -> str:
    """Returns the name that the devkit opens. Only what no file name may hold is encoded."""
    name = f"comp3_det_{split}_{label}.txt"
    return re.sub(r'[\x00-\x1f%/\\:*?"<>|]', lambda found: quote(found[0], safe=""), name)


def voc_results(data: Dataset, found: Sequence[Detections]) -> bytes:
    """Returns one class's file as the devkit reads it: pixels count from 1 and ends are included.

    The devkit splits a line at spaces, so in an id they are written as in a URL.
    """
    ids = (re.sub(r"[\s%]", lambda each: quote(each[0]), name) for name in photo_ids(data))
    lines = (
        f"{name} {score:.6f} {x1 + 1:.2f} {y1 + 1:.2f} {x2:.2f} {y2:.2f}\n"
        for name, each in zip(ids, found, strict=True)
        for score, (x1, y1, x2, y2) in zip(each.scores, each.boxes, strict=True)
    )
    return "".join(lines).encode(errors="surrogateescape")


def is_voc_results(path: Path) -> bool:
    """Tells whether a file is what `voc_results` returns."""
    return bool(_VOC_LINES.fullmatch(path.read_bytes()))


def coco_ids(data: Dataset, labels: Sequence[str]) -> list[int | str]:
    """Returns each class's id in a COCO file. In other data, they count from 1 over all splits."""
    known = dict(data.coco_ids) or {
        name: number for number, name in enumerate(_all_classes(data, labels), 1)
    }
    if missing := [label for label in labels if class_name(label) not in known]:
        raise InputError(f"{data.name}: no category {missing[0]!r}; it has {', '.join(known)}")
    return [known[class_name(label)] for label in labels]


def coco_results(
    data: Dataset, categories: Sequence[int | str], found: Sequence[Sequence[Detections]]
) -> bytes:
    """Returns detections, indexed [class][photo], as pycocotools reads them."""
    ids = [
        name if photo.coco_id is None else photo.coco_id
        for photo, name in zip(data.photos, photo_ids(data), strict=True)
    ]
    rows = [
        json.dumps(
            {
                "image_id": image,
                "category_id": category,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 6),
            }
        )
        for category, column in zip(categories, found, strict=True)
        for image, each in zip(ids, column, strict=True)
        for (x1, y1, x2, y2), score in zip(each.boxes.tolist(), each.scores.tolist(), strict=True)
    ]
    return json_list(rows).encode()


def _all_classes(data: Dataset, labels: Iterable[str]) -> list[str]:
    """Lists the classes of all splits in alphabetical order, and then any that none has."""
    classes = set(data.labels)
    if origin := data.origin:
        for split in origin.splits:
            with contextlib.suppress(InputError):  # Then that split can have no results either.
                classes.update(other_split(origin, split).labels)
    return [*sorted(filter(None, classes)), *sorted(set(map(class_name, labels)) - classes)]
