"""Measures AP and miss rate by PASCAL's protocol.

Usage:   dpmjax evaluate --data=PATH --model=M [flags]
Example: dpmjax evaluate --data=INRIAPerson --model=person-cf --method=cf --output=report.json
"""

import dataclasses
import json

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.cache import journal_for
from dpmjax.cli.command import Command
from dpmjax.cli.outputs import COCO_RESULTS, REPORT, VOC_RESULTS
from dpmjax.detection.export import coco_ids, coco_results, voc_results, voc_results_name
from dpmjax.errors import InputError
from dpmjax.evaluation.report import (
    WHOLE_CURVE_THRESHOLD,
    detect_in_photos,
    detector_and_labels,
    judge,
    require_some,
)
from dpmjax.io.layouts import TESTING_SPLITS, with_boxes
from dpmjax.notes import say


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, TESTING_SPLITS)
    about = "The data's name for the class, if it differs. Of several classes, the one to score."
    command.flag(flags.DEFINE_string, "label", None, about)
    command.flag(flags.DEFINE_string, "output", None, "A JSON file for the figures and the curves.")
    command.flag(
        flags.DEFINE_string,
        "voc_results",
        None,
        "A folder for the detections in the VOC devkit's format. The split needs no labels.",
    )
    command.flag(
        flags.DEFINE_string, "coco_results", None, "The same as one JSON file in COCO's format."
    )
    shared_flags.declare_options(command, [], f"{WHOLE_CURVE_THRESHOLD}, for the whole curve")
    shared_flags.declare_hosts(command)
    command.parse(required=["data", "model"])
    given, outputs = command.flags, command.outputs
    report_file = given.output and outputs.file(given.output, REPORT)
    coco_file = given.coco_results and outputs.file(given.coco_results, COCO_RESULTS)
    voc_folder = given.voc_results and outputs.folder(given.voc_results)
    detector, labels = detector_and_labels(given.model, given.label, shared_flags.options(command))
    data = shared_flags.dataset(command, TESTING_SPLITS, quiet=True)
    if not (given.split or voc_folder or coco_file):
        data = with_boxes(data)
    say(*data.notes)
    if voc_folder and len(set(labels)) < len(labels):
        raise InputError("--voc_results has one file for each class, so give one model for each")
    voc_files = [
        outputs.file(voc_folder / voc_results_name(data.split, label), VOC_RESULTS)
        for label in (labels if voc_folder else ())
    ]
    categories = coco_ids(data, labels) if coco_file else []
    # Results for a server can be written for a split whose labels only it has.
    scored = report_file or not (voc_files or coco_file) or any(map(data.count, labels))
    if scored:
        require_some(data, labels)

    command.way_on = "the same command goes on from the photos that are done"
    with journal_for(detector, [f"{given.data}/{data.split}"]) as journal:
        found = detect_in_photos(detector, data, journal)
        # Files come first, since whoever reads standard output may have left.
        for file, detections in zip(voc_files, found.detections, strict=False):
            file.write(voc_results(data, detections))
            say(f"wrote {file.path}")
        if coco_file:
            coco_file.write(coco_results(data, categories, found.detections))
            say(f"wrote {coco_file.path}")
        if not scored:
            say(*found.notes, f"AP is not measured, since {data.title} lacks boxes of a class")
            return
        report = judge(detector, data, labels, found)
        if report_file:
            with_all = dataclasses.replace(report, notes=(*data.notes, *report.notes))
            report_file.write(json.dumps(with_all.as_json()).encode() + b"\n")
        outputs.print(report)
        say(*report.notes)
