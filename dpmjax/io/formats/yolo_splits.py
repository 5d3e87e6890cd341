"""Finds the photos and label files of the splits that YOLO's file of settings lists."""

from functools import partial
from pathlib import Path

from dpmjax.io.files import naming
from dpmjax.io.folders import is_photo
from dpmjax.io.formats import yolo, yolo_config
from dpmjax.io.formats.yolo_config import Config
from dpmjax.io.labels import grouping, names, parsing
from dpmjax.io.labels.entries import Entry, Reading, Split, Splits
from dpmjax.io.labels.inventory import Inventory, format_of, is_under
from dpmjax.io.labels.pairing import Place, best_claims


def configured_splits(inventory: Inventory) -> Splits:
    """Returns the splits of the file of settings that was named, or that is in the folder."""
    files = [
        file
        for file in inventory.files
        if file.suffix.lower() in yolo_config.SUFFIXES and not inventory.folders_of(file)
    ]
    files.sort(key=lambda file: file.stem.lower() != "data")
    configs = [each for each in map(yolo_config.read_config, files) if each and each.sources]
    if not configs:
        return {}
    config = configs[0]
    # Other programs list splits too, beside labels of another format.
    other_format = inventory.labels and "YOLO" not in inventory.labels
    if other_format and is_under(config.root, inventory.root):
        return {}
    inventory.understood.add(config.file)
    inventory.move_root(config.root)
    splits = {}
    for split, sources in config.sources.items():
        located = [(source, _located(inventory, config, source)) for source in sources]
        places = [place for _, place in located if place]
        inventory.understood.update(places)
        absent = f"its {split} split, {sources[0]}, does not exist"
        read = partial(_read, inventory, config, split, located)
        splits[split] = Split(read, missing="" if inventory.images or places else absent)
    return splits


def _located(inventory: Inventory, config: Config, source: str) -> Path | None:
    """Finds a source that may have moved, but never in a place that another could mean."""
    parts = names.stated_path(source).parts
    everyone = [names.stated_path(s).parts for each in config.sources.values() for s in each]
    telling = [i for i, part in enumerate(parts) if part != ".." and not names.is_role(part)]
    # A tail must keep what sets it apart from the other sources, or its last telling name.
    least = max(len(parts) - max([names.shared_length(everyone), *telling]), 1)
    if found := next(config.tails(source, least), None):
        return found
    if not (split := next(filter(None, map(names.folder_split, reversed(parts))), None)):
        return None
    if Path(source).suffix.lower() == ".txt" or is_photo(Path(source)):
        return None
    # Between layouts, train/images becomes images/train.
    above = {photo.parent for photo in inventory.photos_in(inventory.root)}
    alike = [
        folder
        for folder in above
        if (own := Place.of(folder.parts[len(inventory.root.parts) :])).splits == {split}
        and not own.telling
    ]
    return alike[0] if len(alike) == 1 else None


def _read(
    inventory: Inventory, config: Config, split: str, sources: list[tuple[str, Path | None]]
) -> Reading:
    reading = Reading(str(config.file), [], unlabelled_is_background=True)
    inventory.look_also_in(
        place if place.is_dir() else place.parent for _, place in sources if place
    )
    members: dict[Path, None] = {}
    folders = []
    for source, place in sources:
        if place and place.is_file():
            members |= dict.fromkeys(_listed(inventory, place, split, reading))
        elif inventory.images:
            folders.append(Place.of(names.stated_path(source).parts[-2:]))
        elif place:
            members |= dict.fromkeys(inventory.photos_in(place))
            if place.name.lower() != names.stated_path(source).name.lower() and source != ".":
                reading.notes.add("# folder[/s] [is/are] found elsewhere", f"{source} at {place}")
        else:
            reading.notes.add(f"# source[/s] of the split {split} do[es/] not exist", source)

    files = _label_files(inventory, list(members))
    entries = list(map(grouping.own_entry, files))
    matches, pool = inventory.pair(entries, members)
    claims = best_claims(entries, matches)
    if folders and pool:
        members |= dict.fromkeys(_moved_photos(inventory, config, folders, claims, pool.photos))
    homes = {claim.source.parent for photo in members for claim in claims.get(photo, ())}
    reading.members, reading.others = list(members), []
    for entry, match in zip(entries, matches, strict=True):
        named = names.folder_split(split) in Place.of(inventory.folders_of(entry.source)).splits
        if not match.photos:
            ours = (named or entry.source.parent in homes) and format_of(entry.source) == "YOLO"
        elif not (ours := any(photo in members for photo in match.photos)) and named:
            template = f"# label file[/s] [is/are] of photos that {config.file.name} omits from"
            reading.notes.add(f"{template} the split {split}", entry)
        (reading.entries if ours else reading.others).append(entry)
    labelled = [e.source for e, match in zip(entries, matches, strict=True) if match.photos]
    inventory.understood.update(labelled)
    yolo.fill(reading.entries, [config.classes(inventory)] * len(reading.entries), labelled)
    return reading


def _listed(inventory: Inventory, place: Path, split: str, reading: Reading) -> list[Path]:
    """Returns the photos that a file lists, or the one that it is."""
    if is_photo(place):
        return [place]
    with naming(place):
        lines = [n for n in parsing.read_lines(place) if n and not n.startswith("#")]
    entries = [Entry(place, [line]) for line in dict.fromkeys(lines)]
    matches, _ = inventory.pair(entries)
    claims, found = best_claims(entries, matches), []
    for entry, match in zip(entries, matches, strict=True):
        if len(match.photos) == 1 and entry in claims[match.photos[0]]:
            found.append(match.photos[0])
        else:
            template = "# listed photo[/s] [is/are] missing (--images names another folder)"
            reading.notes.add(template, entry)
    inventory.look_also_in({photo.parent for photo in found} if not inventory.images else ())
    return found


def _label_files(inventory: Inventory, photos: list[Path]) -> list[Path]:
    """Lists the text files under the root, and those that belong with photos outside it."""
    folders = [inventory.root]
    for folder in dict.fromkeys(photo.parent for photo in photos):
        if not inventory.images and not is_under(folder, inventory.root):
            folders.append(folder)
            # Its labels may also be at the path that has `labels` for the last `images`.
            parts = folder.parts
            roles = [i for i, part in enumerate(parts) if part.lower() in names.PHOTO_FOLDERS]
            mirrors = (Path(*parts[:i], "labels", *parts[i + 1 :]) for i in roles[-1:])
            folders += filter(Path.is_dir, mirrors)
    files = (file for folder in folders for file in inventory.files_in(folder))
    lists = {file for file in inventory.understood if format_of(file) != "YOLO"}
    return list(dict.fromkeys(f for f in files if f.suffix.lower() == ".txt" and f not in lists))


def _moved_photos(
    inventory: Inventory,
    config: Config,
    folders: list[Place],
    claims: dict[Path, list[Entry]],
    photos: list[Path],
) -> list[Path]:
    """Picks a split's photos from the user's folder: by where they or their labels lie."""
    if len({source for each in config.sources.values() for source in each}) == 1:
        return photos
    start = len(inventory.images.parts) if inventory.images else 0

    def belongs(photo: Path) -> bool:
        of_labels = [inventory.folders_of(entry.source) for entry in claims.get(photo, ())]
        return any(
            own.splits & folder.splits if folder.splits else own.telling & folder.telling
            for own in map(Place.of, [photo.parts[start:-1], *of_labels])
            for folder in folders
        )

    return list(filter(belongs, photos))
