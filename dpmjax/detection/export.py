"""Detections as text, in dpmjax's JSON and in the formats of VOC and COCO."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from dpmjax.detection.detections import Detections
from dpmjax.errors import InputError
from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.files import PathLike, write_file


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


def write_voc_results(
    folder: PathLike, split: str, label: str, results: Iterable[tuple[Path, Detections]]
) -> Path:
    """Writes one class's file as the devkit reads it: pixels count from 1 and ends are included."""
    lines = [
        f"{image.stem} {score:.6f} {x1 + 1:.2f} {y1 + 1:.2f} {x2:.2f} {y2:.2f}\n"
        for image, found in results
        for score, (x1, y1, x2, y2) in zip(found.scores, found.boxes, strict=True)
    ]
    path = Path(folder) / quote(f"comp3_det_{split}_{label}.txt", safe="")
    write_file(path, "".join(lines).encode(errors="surrogateescape"))
    return path


def coco_ids(data: Dataset, labels: Sequence[str]) -> list[int | str]:
    """Returns each class's id in a COCO file. In other data, classes count from 1 by name."""
    names = sorted({*filter(None, data.labels), *map(class_name, labels)})
    known = dict(data.coco_ids) or {name: number for number, name in enumerate(names, 1)}
    if missing := [label for label in labels if class_name(label) not in known]:
        raise InputError(f"{data.name}: no category {missing[0]!r}; it has {', '.join(known)}")
    return [known[class_name(label)] for label in labels]


def write_coco_results(
    path: PathLike, data: Dataset, labels: Sequence[str], found: Sequence[Sequence[Detections]]
) -> None:
    """Writes detections, indexed [class][photo], as pycocotools reads them."""
    rows = [
        json.dumps(
            {
                "image_id": photo.path.stem if photo.coco_id is None else photo.coco_id,
                "category_id": category,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 6),
            }
        )
        for category, column in zip(coco_ids(data, labels), found, strict=True)
        for photo, each in zip(data.photos, column, strict=True)
        for (x1, y1, x2, y2), score in zip(each.boxes.tolist(), each.scores.tolist(), strict=True)
    ]
    write_file(path, json_list(rows).encode())
