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
from dpmjax.io.labels.pairing import Pool, best_claims
from dpmjax.io.labels.parsing import flag, number

# A class's list follows each id with whether the photo shows the class.
_FLAGGED = re.compile(r"(.*\S)\s+(?:-1|0|1)")
_UNLABELLED = "# listed photo[/s] [has/have] no XML file, and [is/are] not learned or scored"


def devkit_splits(inventory: Inventory) -> Splits:
    """Makes a split of each list in `ImageSets/Main`, in a year's folder or in its devkit."""
    years: dict[Path, dict[str, Path]] = collections.defaultdict(dict)
    for file in inventory.files:
        if file.suffix.lower() == ".txt":
            folders = [name.lower() for name in inventory.folders_of(file)]
            if folders[-2:] == ["imagesets", "main"] and len(folders) <= 4:
                years[file.parents[2]][file.stem.lower()] = file
    for lists in years.values():
        sets = next(iter(lists.values())).parents[1]
        inventory.understood.update(inventory.files_in(sets))
    if len(years) > 1:
        raise InputError(f"it holds several years: name one of {', '.join(y.name for y in years)}")
    lists, splits = next(iter(years.values()), {}), {}
    for name, file in lists.items():
        # The devkit repeats each split for each class, as car_train.txt, with the same photos.
        extra = "_" in name and name.rpartition("_")[2] in lists
        read = partial(_read_listed, inventory, file, lone=len(lists) == 1)
        splits[name] = Split(read, extra=extra)
    return splits


def _read_listed(inventory: Inventory, listing: Path, *, lone: bool) -> Reading:
    with naming(listing):
        lines = list(filter(None, parsing.read_lines(listing)))
    flagged = list(filter(None, map(_FLAGGED.fullmatch, lines)))
    files = _files_by_id(inventory, listing, lines)
    if len(flagged) == len(lines) and not any(files.values()):
        files = _files_by_id(inventory, listing, [match[1] for match in flagged])
    reading, labelled = Reading(str(listing), [], others=[] if lone else None), []
    for identifier, file in files.items():
        if file:
            labelled.append(entry := grouping.own_entry(file))
        else:
            # The test sets of 2008 and later are published without annotations.
            entry = Entry(listing, [identifier], exhaustive=False)
            reading.notes.add(_UNLABELLED, identifier)
        entry.voc_id = identifier
        reading.entries.append(entry)
    grouping.filled(labelled, fill)
    return reading


def _files_by_id(inventory: Inventory, listing: Path, lines: list[str]) -> dict[str, Path | None]:
    """Finds the XML file of each id in a list, by the rules that pair labels with photos."""
    year, ids = listing.parents[2], dict.fromkeys(map(names.stem_of, lines))
    files = [f for f in inventory.files if f.suffix.lower() == ".xml" and is_under(f, year)]
    entries = [Entry(year / listing.name, [identifier], listing.stem) for identifier in ids]
    claims = best_claims(entries, Pool(files, [year], year).matches(entries, ()))
    return ids | {entry.names[0]: file for file, own in claims.items() for entry in own}


def fill(entry: Entry) -> None:
    """Reads an entry's file into it."""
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
