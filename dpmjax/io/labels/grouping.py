"""Groups label files into splits by the names of their folders, or by their own."""

import collections
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from dpmjax._runtime.threads import progress
from dpmjax.io.files import naming
from dpmjax.io.labels import names
from dpmjax.io.labels.entries import Entry, Reading, Split, Splits
from dpmjax.io.labels.inventory import Inventory

WHOLE = "all"


def split_folder(inventory: Inventory, file: Path) -> str | None:
    """Returns the name of the split's folder that a file is in."""
    return next((n.lower() for n in inventory.folders_of(file) if names.folder_split(n)), None)


def own_entry(file: Path) -> Entry:
    """Returns an empty entry for a file that has the name of its photo."""
    return Entry(file, [file.stem])


def filled(entries: list[Entry], fill: Callable[[Entry], None]) -> list[Entry]:
    """Reads the file of each entry into it."""
    for entry in progress(entries, "reading labels"):
        with entry.reading():
            fill(entry)
    return entries


def with_damaged(inventory: Inventory, files: list[Path]) -> list[Path]:
    """Adds the files that are named like labels of a photo but do not look like any."""
    known = {file for each in inventory.labels.values() for file in each}
    folders, ending = {file.parent for file in files}, files[0].suffix.lower()
    odd = [file for file in inventory.files if file.suffix.lower() == ending and file not in known]
    if not odd:
        return files
    matches, _ = inventory.pair(list(map(own_entry, odd + files)))
    damaged = []
    for file, match in zip(odd, matches, strict=False):
        in_label_folder = not names.LABEL_FOLDERS.isdisjoint(map(names.plain, file.parts[-4:-1]))
        if match.photos and (file.parent in folders or in_label_folder):
            damaged.append(file)
    return sorted(files + damaged, key=lambda file: file.parts)


def plain_files(inventory: Inventory, files: list[Path], fill: Callable[[Entry], None]) -> Splits:
    """Is `file_for_each_photo` for a format whose files can each be read alone."""
    return file_for_each_photo(
        inventory,
        with_damaged(inventory, files),
        lambda own: Reading(str(inventory.path), filled(own, fill)),
    )


def file_for_each_photo(
    inventory: Inventory, files: list[Path], read: Callable[[list[Entry]], Reading]
) -> Splits:
    """Makes a split of each folder such as `train`, or one of all the files."""
    groups, folders = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        groups[split_folder(inventory, file)].append(file)
        if below := [n for n in inventory.folders_of(file) if not names.is_role(n)]:
            folders[below[0].lower()].append(file)
    strays = groups.pop(None, [])
    trains = any(names.folder_split(name or "") in ("train", "trainval") for name in groups)
    stray_split = WHOLE if not groups else "other" if trains else "train"

    def read_files(own: list[Path]) -> Reading:
        reading = read(list(map(own_entry, own)))
        reading.others = list(map(own_entry, sorted(set(files).difference(own))))
        if groups and reading.others:
            template = f"# label file[/s] in no split's folder [is/are] the split {stray_split}"
            reading.notes.add(f"{template}; --split={WHOLE} takes every file", *strays)
        return reading

    extra = {
        name: Split(partial(read_files, own), extra=True)
        for name, own in [*folders.items(), (WHOLE, files)]
    }
    listed = [*groups.items(), (stray_split, strays)]
    return extra | {name: Split(partial(read_files, own)) for name, own in listed if name and own}


def file_for_each_split(
    inventory: Inventory, files: Sequence[Path], read: Callable[[Path], Reading]
) -> Splits:
    """Makes a split of each file. Files of one name in several folders make one together."""
    groups = collections.defaultdict(list)
    for file in files:
        groups[split_name(inventory, file)].append(file)
    return {name: Split(partial(read_together, name, own, read)) for name, own in groups.items()}


def split_name(inventory: Inventory, file: Path) -> str:
    """Names the split that a file lists."""
    name = re.sub(r"^(instances|annotations|image_info)[_-]", "", file.stem.lower())
    return name if names.named_split(name) else split_folder(inventory, file) or name


def read_together(split: str, files: Sequence[Path], read: Callable[[Path], Reading]) -> Reading:
    """Joins the files of one split."""
    readings = []
    for file in files:
        with naming(file):
            readings.append(read(file))
    whole, *others = readings
    for each in others:
        whole.entries += each.entries
        whole.notes.extend(each.notes)
    for entry in whole.entries:
        entry.split = split
        if others:  # Each file has ids of its own.
            entry.coco_id = None
    if others:
        whole.coco_ids = ()
        whole.notes.add("# label files are read as one split", *files)
    return whole
