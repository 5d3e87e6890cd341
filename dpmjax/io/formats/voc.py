"""Reads PASCAL VOC's XML: in a devkit of any year, or loose as labelling tools save it."""

import collections
import re
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from dpmjax.errors import InputError
from dpmjax.io.files import naming
from dpmjax.io.labels import grouping, names, parsing
from dpmjax.io.labels.entries import Entry, Reading, Split, Splits
from dpmjax.io.labels.inventory import Inventory, is_under
from dpmjax.io.labels.pairing import Place
from dpmjax.io.labels.parsing import flag, number

# A class's list follows each id with whether the photo shows the class.
_FLAGGED = re.compile(r"(.*\S)\s+(?:-1|0|1)")


def loose_splits(inventory: Inventory, files: list[Path]) -> Splits:
    """Goes by the names of the folders."""
    return grouping.file_for_each_photo(
        inventory,
        grouping.with_damaged(inventory, files),
        lambda own: Reading(str(inventory.path), grouping.filled(own, _fill)),
    )


def devkit_splits(inventory: Inventory) -> Splits:
    """Makes a split of each list in `ImageSets/Main`, in a year's folder or in its devkit."""
    years: dict[Path, dict[str, Path]] = collections.defaultdict(dict)
    for file in inventory.files:
        if file.suffix.lower() == ".txt":
            folders = [name.lower() for name in inventory.folders_of(file)]
            if "imagesets" in folders:
                inventory.understood.add(file)
            if folders[-2:] == ["imagesets", "main"] and len(folders) <= 4:
                years[file.parents[2]][file.stem.lower()] = file
    if len(years) > 1:
        raise InputError(f"it holds several years: name one of {', '.join(y.name for y in years)}")
    return {
        # The devkit repeats each split for each class, as car_train.txt, with the same photos.
        name: Split(
            partial(_read_listed, inventory, file, list(lists.values())),
            extra="_" in name and name.rpartition("_")[2] in lists,
        )
        for lists in years.values()
        for name, file in lists.items()
    }


def _read_listed(inventory: Inventory, listing: Path, lists: list[Path]) -> Reading:
    year = listing.parents[2]
    files = [f for f in inventory.files if f.suffix.lower() == ".xml" and is_under(f, year)]
    # An id is a path below the folder of annotations, or only its end.
    by_id = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: not grouping.is_label_folder(file), reverse=True):
        below = file.relative_to(year).with_suffix("").parts
        by_id[names.plain("/".join(below[1:] or below))] = [file]
    by_stem = collections.defaultdict(list)
    for file in files:
        by_stem[names.plain(file.stem)].append(file)

    def files_of(identifier: str) -> list[Path]:
        stated = names.stated_path(names.plain(identifier))
        return by_id.get(str(stated)) or by_stem.get(stated.name, [])

    with naming(listing):
        lines = list(filter(None, parsing.read_lines(listing)))
    flagged = list(filter(None, map(_FLAGGED.fullmatch, lines)))
    if len(flagged) == len(lines) and not any(map(files_of, lines)):
        lines = [match[1] for match in flagged]
    reading, labelled = Reading(str(listing), []), []
    for identifier in dict.fromkeys(map(names.stem_of, lines)):
        own = files_of(identifier)
        # Under another folder, a file of that name is another photo's.
        if len(own) == 1 and _agrees(identifier, own[0].relative_to(year)):
            labelled.append(entry := grouping.own_entry(own[0]))
        else:
            # The test sets of 2008 and later are published without annotations.
            entry = Entry(listing, [identifier], exhaustive=False)
            template = (
                "# listed photo[/s] [has/have] no XML file, and [is/are] not learned or scored"
            )
            reading.notes.add(template, identifier)
        entry.voc_id = identifier
        reading.entries.append(entry)
    grouping.filled(labelled, _fill)
    if len(lists) == 1:
        reading.others = []
    return reading


def _agrees(identifier: str, file: Path) -> bool:
    stated, own = (
        Place.of(each.parts[:-1]).telling for each in (names.stated_path(identifier), file)
    )
    return not stated or not own or not stated.isdisjoint(own)


def _fill(entry: Entry) -> None:
    root = parsing.read_xml(entry.source)
    if root.tag != "annotation":
        raise InputError(f"not VOC's XML: it starts with <{root.tag}>, not <annotation>")
    entry.shape = parsing.stated_shape(root.findtext("size/height"), root.findtext("size/width"))
    entry.also_named(root.findtext("filename", ""))
    for element in root.iterfind("object"):
        with entry.reading_box():
            _add(entry, element)


def _add(entry: Entry, element: Element) -> None:
    if not (label := element.findtext("name", "").strip()):
        raise InputError("an <object> has no <name>")
    edges = [
        number(element.findtext(f"bndbox/{name}"), f"<{name}> of a {label}") - 1
        for name in ("xmin", "ymin", "xmax", "ymax")
    ]
    # CVAT writes a turned box as it would be upright.
    stated = element.iterfind("attributes/attribute")
    turns = [each.findtext("value") for each in stated if each.findtext("name") == "rotation"]
    degrees = number(turns[0] or 0, f"the rotation of a {label}") if turns else 0
    difficult = flag(element.findtext("difficult"), f"<difficult> of a {label}")
    entry.add_inclusive(edges, label, difficult=difficult, degrees=degrees)
