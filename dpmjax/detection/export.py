"""Detections as text, in dpmjax's JSON and in the VOC devkit's format."""

import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

import numpy as np

from dpmjax.detection.detections import Detections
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
                "box": rounded(box),
                "parts": rounded(parts[~np.isnan(parts[:, 0])]),
            }
        )
        for label, score, box, parts in zip(
            found.labels, found.scores, found.boxes, found.parts, strict=True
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
