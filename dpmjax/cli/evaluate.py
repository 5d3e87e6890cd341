"""Measures AP and miss rate by PASCAL's protocol.

Usage:   dpmjax evaluate --data=PATH --model=M [flags]
Example: dpmjax evaluate --data=INRIAPerson --model=person-cf --method=cf --output=report.json
"""

import json

from absl import flags

from dpmjax.cli import shared_flags
from dpmjax.cli.command import Command, check_folder, check_output, say
from dpmjax.detection.export import coco_ids, write_coco_results, write_voc_results
from dpmjax.errors import InputError
from dpmjax.evaluation.report import (
    WHOLE_CURVE_THRESHOLD,
    detect_in_photos,
    evaluate,
    whole_curve_detector,
)
from dpmjax.io.files import write_file
from dpmjax.io.layouts import TESTING_SPLITS
from dpmjax.io.model_file import load_model


def main(command: Command) -> None:
    """Runs the command."""
    shared_flags.declare_data(command, TESTING_SPLITS)
    command.flag(
        flags.DEFINE_list, "model", None, f"{shared_flags.MODEL_HELP} Commas join several."
    )
    command.flag(
        flags.DEFINE_string, "label", None, "The data's name for the class, if it differs."
    )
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
    shared_flags.declare_options(command, f"{WHOLE_CURVE_THRESHOLD}, for the whole curve")
    shared_flags.declare_hosts(command)
    command.parse(required=["data", "model"])
    given, options = command.flags, shared_flags.options(command)
    for output in (given.output, given.coco_results):
        check_output(output, ".json")
    models = list(map(load_model, given.model))
    data = shared_flags.dataset(command, TESTING_SPLITS)
    for note in data.notes:
        say(note)
    labels = [given.label or model.label for model in models]
    if given.voc_results:
        check_folder(given.voc_results)
        if len(set(labels)) < len(labels):
            raise InputError(
                "--voc_results has one file for each class, so give one model for each"
            )

    if given.coco_results:
        coco_ids(data, labels)

    if (given.voc_results or given.coco_results) and not data.labels and not given.output:
        detections = detect_in_photos(whole_curve_detector(models, **options), data)
    else:
        report = evaluate(models, data, label=given.label, **options)
        detections = [each.detections for each in report.classes]
        print(report)
        if given.output:
            write_file(given.output, json.dumps(report.as_json()).encode())
    if given.voc_results:
        for label, found in zip(labels, detections, strict=True):
            results = zip((photo.path for photo in data.photos), found, strict=True)
            say(f"wrote {write_voc_results(given.voc_results, data.split, label, results)}")
    if given.coco_results:
        write_coco_results(given.coco_results, data, labels, detections)
        say(f"wrote {given.coco_results}")
