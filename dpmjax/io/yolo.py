"""Reads YOLO's text files: a line for each box, with a class's number and fractions of the image.

The classes and splits come from Ultralytics' YAML, Darknet's `.data`, or the folder alone.
"""

from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from dpmjax.errors import InputError
from dpmjax.io.dataset import UNNAMED, Dataset, Labelled, Photo, Splits, checked_box, hull, number
from dpmjax.io.files import entries, naming, read_annotation, read_lines
from dpmjax.io.images import image_shape, images_in
from dpmjax.io.pictures import Pictures
from dpmjax.parallel import progress

_SPLITS = ("train", "val", "valid", "test")
_NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
_FURTHEST = 2  # A box may cross the border a little. Much larger numbers are pixels.


class _Classes(NamedTuple):
    """The name of each class's number, if known, and whether lines go on with key points."""

    names: dict[int, str]
    key_points: bool = False


def configured_splits(path: Path) -> Splits:
    """Returns the splits that a YAML or `.data` file lists. `path` is that file or its folder."""
    for file in [path] if path.is_file() else entries(path).values():
        if file.suffix.lower() in (".yaml", ".yml", ".data"):
            with naming(file):
                config = (
                    _darknet_config(file) if file.suffix.lower() == ".data" else _yaml_config(file)
                )
                if config.get("names") and (listed := [n for n in _SPLITS if config.get(n)]):
                    return {name: partial(_read_configured, file, config, name) for name in listed}
    return {}


def loose_splits(path: Path) -> Splits:
    """Takes text files in `labels`, or beside their images. Subfolders may be the splits."""
    folder = entries(path).get("labels", path)
    if _label_files(folder):
        return {"all": partial(_read_loose, folder)}
    inside = entries(folder).items() if folder != path else ()
    return {name: partial(_read_loose, each) for name, each in inside if _label_files(each)}


def _yaml_config(file: Path) -> dict[str, Any]:
    import yaml

    try:
        # Every value stays text, so that a class may be called "no" or "1".
        config = yaml.load(read_annotation(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"not valid YAML ({' '.join(str(error).split())})") from error
    return {key.lower(): value for key, value in config.items()} if isinstance(config, dict) else {}


def _darknet_config(file: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for line in read_lines(file) if not line.startswith("#"))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _read_configured(
    file: Path, config: dict[str, Any], split: str, images: Path | None
) -> Dataset:
    with naming(file):
        root = file.parent
        if isinstance(config.get("path"), str) and (root / config["path"]).is_dir():
            root /= config["path"]
        classes = _Classes(_class_names(config["names"], root), "kpt_shape" in config)
        pairs = []
        for source in config[split] if isinstance(config[split], list) else [config[split]]:
            place = _located(str(source), root, file.parent)
            if place and place.is_file():
                pictures = Pictures.near(root, images)
                for name in filter(None, _lines_of(place)):
                    stated = _located(name, root) or _located(_with_ending(name), root)
                    image = (
                        stated
                        if stated and stated.suffix != ".txt" and not images
                        else pictures.find(name)
                    )
                    pairs.append((image, stated or root / name))
            elif place or images:
                stated = place or root / str(source)
                [shown, *_] = (
                    Pictures.near(stated, images, [stated.name]).folders if images else [stated]
                )
                pairs += [(each, stated / each.relative_to(shown)) for each in images_in(shown)]
            else:
                raise InputError(f"its {split} split, {source}, does not exist")
    labels = _LabelFinder()
    return _dataset(file, [(image, labels.of(stated)) for image, stated in pairs], classes)


def _read_loose(folder: Path, images: Path | None) -> Dataset:
    base = folder.parent if folder.parent.name.lower() == "labels" else folder
    files = _label_files(folder)
    with naming(folder):
        pictures = Pictures.near(base, images, [folder.name] if base != folder else [])
    labelled = {}
    for file in files:
        with naming(file):
            labelled[pictures.find(file.stem)] = file
    # By YOLO's convention, an image without a text file shows no object.
    homes = {image.parent for image in labelled}
    pairs = [
        (image, labelled.get(image))
        for home in sorted(homes)
        for image in images_in(home)
        if image.parent == home
    ]
    nearby = (
        each for place in (folder, base, base.absolute().parent) for each in entries(place).values()
    )
    listing = next(
        (f for f in nearby if f.name.lower() in _NAME_FILES or f.suffix == ".names"), None
    )
    return _dataset(folder, pairs, _Classes(dict(enumerate(_lines_of(listing))) if listing else {}))


class _LabelFinder:
    """Finds an image's text file: where `labels` replaces `images` in its path, or beside it."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def of(self, image: Path) -> Path | None:
        parts = list(image.parent.parts)
        last = max(
            (i for i, p in enumerate(parts) if p.lower() in ("images", "jpegimages")), default=None
        )
        folders = [image.parent]
        if last is not None:
            above = Path(*parts[:last])
            folders.insert(
                0, self._listing(above).get("labels", above / "labels").joinpath(*parts[last + 1 :])
            )
        name = f"{image.stem.lower()}.txt"
        return next((self._listing(f)[name] for f in folders if name in self._listing(f)), None)

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            self._listings[folder] = entries(folder)
        return self._listings[folder]


def _dataset(source: Path, pairs: list[tuple[Path, Path | None]], classes: _Classes) -> Dataset:
    photos = []
    for image, labels in progress(pairs, "reading labels"):
        shape = image_shape(image)
        with naming(labels or image):
            lines = (
                [line.partition("#")[0].split() for line in read_lines(labels)] if labels else []
            )
            photos.append(
                Photo(image, tuple(_object(f, shape, classes) for f in lines if f), shape)
            )
    if not classes.names and len({each.label for photo in photos for each in photo.objects}) == 1:
        photos = [
            Photo(p.path, tuple(each._replace(label=UNNAMED) for each in p.objects), p.shape)
            for p in photos
        ]
    return Dataset(tuple(photos), str(source))


def _object(fields: list[str], shape: tuple[int, int], classes: _Classes) -> Labelled:
    kind, *values = (number(field, "a field of a line") for field in fields)
    if not kind.is_integer() or kind < 0 or (classes.names and kind not in classes.names):
        raise InputError(
            f"a line has the class {fields[0]}, and {len(classes.names)} are named, from 0"
        )
    # After the box may come key points or a confidence. Three or more pairs are a polygon.
    if len(values) in (4, 5) or (classes.key_points and len(values) > 4):
        x, y, width, height = values[:4]
        box = checked_box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = hull(values)
    else:
        raise InputError(f"a line has {len(fields)} fields, not a class and four numbers")
    if max(map(abs, box)) > _FURTHEST:
        raise InputError(f"the line {' '.join(fields[:5])!r} is not in fractions of the image")
    x1, y1, x2, y2 = (edge * side for edge, side in zip(box, 2 * shape[::-1], strict=True))
    return Labelled((x1, y1, x2, y2), classes.names.get(int(kind), str(int(kind))))


def _class_names(names: Any, root: Path) -> dict[int, str]:
    if isinstance(names, str):
        if not (file := _located(names, root)):
            raise InputError(f"its list of class names, {names}, does not exist")
        names = _lines_of(file)
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    named = {int(number(str(key), "a class's number")): name for key, name in pairs}
    if not all(isinstance(name, str) for name in named.values()):
        raise InputError("each of its names must be text")
    return named


def _located(name: str, *roots: Path) -> Path | None:
    """Finds a path that was written for another folder or computer, by its longest tail."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    tails = (root.joinpath(*parts[first:]) for first in range(len(parts)) for root in roots)
    return next((path for path in tails if path.exists()), None)


def _with_ending(name: str) -> str:
    return f"{name.rpartition('.')[0]}.txt"


def _lines_of(file: Path) -> list[str]:
    with naming(file):
        return "\n".join(read_lines(file)).rstrip().splitlines()


def _label_files(folder: Path) -> list[Path]:
    """Lists the text files of a folder, if they look like YOLO's, but for lists and notes."""
    others = (*_NAME_FILES, "readme", "license", *(f"{split}.txt" for split in _SPLITS))
    files = [
        f for n, f in entries(folder).items() if n.endswith(".txt") and not n.startswith(others)
    ]
    starts = (read_annotation(file).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n\t")[:1] for file in files)
    return files if any(start.isdigit() for start in starts) else []
