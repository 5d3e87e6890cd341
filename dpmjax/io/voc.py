"""Reads PASCAL VOC's XML: in a devkit of any year, or loose as labelling tools save it."""

from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from dpmjax.errors import InputError
from dpmjax.io.dataset import (
    Dataset,
    Labelled,
    Photo,
    Splits,
    checked_box,
    flag,
    number,
    stated_shape,
)
from dpmjax.io.files import entries, naming, read_lines, read_xml, xml_files
from dpmjax.io.pictures import Pictures
from dpmjax.parallel import progress


def devkit_splits(path: Path) -> Splits:
    """Returns the lists of images of a year's folder, or of a devkit that holds one year."""
    folders = (path, *entries(path).values())
    years = [each for each in folders if {"annotations", "imagesets"} <= entries(each).keys()]
    if not years:
        return {}
    if len(years) > 1:
        raise InputError(f"it holds several years: name one of {', '.join(y.name for y in years)}")
    image_sets = entries(years[0])["imagesets"]
    lists = entries(entries(image_sets).get("main", image_sets / "Main")).values()
    found = {file.stem.lower(): file for file in lists if file.suffix.lower() == ".txt"}
    # The devkit repeats each split for each class, as car_train.txt, with the same images.
    return {
        name: partial(_read_listed, file)
        for name, file in found.items()
        if "_" not in name or name.split("_")[-1] not in found
    }


def loose_splits(path: Path) -> Splits:
    """Takes XML files beside their images, or in a folder of their own, as one split."""
    inside = entries(path)
    for place in (
        path,
        *(inside[n] for n in ("annotations", "labels", "xml", "xmls") if n in inside),
    ):
        if files := xml_files(place, "annotation"):
            return {"all": partial(_read_loose, place, files)}
    return {}


def _read_listed(listing: Path, images: Path | None) -> Dataset:
    folder = entries(listing.parents[2])["annotations"]
    annotations = entries(folder)
    with naming(listing):
        pictures = Pictures.near(folder, images)
        names = list(dict.fromkeys(filter(None, read_lines(listing))))
        # The test sets of 2008 and later are published without annotations.
        if not any(f"{name.lower()}.xml" in annotations for name in names):
            return Dataset(
                tuple(Photo(pictures.find(n), exhaustive=False) for n in names), str(listing)
            )
    files = [annotations.get(f"{name.lower()}.xml", folder / f"{name}.xml") for name in names]
    return Dataset(_read_photos(files, pictures), str(listing))


def _read_loose(place: Path, files: list[Path], images: Path | None) -> Dataset:
    with naming(place):
        pictures = Pictures.near(files[0].parent, images, [files[0].parent.name])
    photos = _read_photos(files, pictures)
    # Tools save no file for a photo that nobody has looked at, so it may well show the class.
    unlabelled = len(set(pictures.first_images()) - {photo.path for photo in photos})
    notes = (f"{unlabelled} images have no XML file and are left out",) if unlabelled else ()
    return Dataset(photos, str(place), notes=notes if place.is_dir() else ())


def _read_photos(files: list[Path], pictures: Pictures) -> tuple[Photo, ...]:
    return tuple(_read_photo(file, pictures) for file in progress(files, "reading labels"))


def _read_photo(path: Path, pictures: Pictures) -> Photo:
    with naming(path):
        root = read_xml(path)
        if root.tag != "annotation":
            raise InputError(f"not VOC's XML: it starts with <{root.tag}>, not <annotation>")
        shape = stated_shape(root.findtext("size/height"), root.findtext("size/width"))
        # Renaming a pair of files leaves <filename> stale, so the file's own name comes first.
        stated = root.findtext("filename", "").strip()
        own = path.stem + (Path(stated).suffix if Path(stated).stem == path.stem else "")
        objects = tuple(map(_object, root.iterfind("object")))
        return Photo(pictures.find(own, stated), objects, shape)


def _object(element: Element) -> Labelled:
    if not (label := element.findtext("name", "").strip()):
        raise InputError("an <object> has no <name>")
    x1, y1, x2, y2 = (
        number(element.findtext(f"bndbox/{name}"), f"<{name}> of a {label}")
        for name in ("xmin", "ymin", "xmax", "ymax")
    )
    difficult = flag(element.findtext("difficult"), f"<difficult> of a {label}")
    return Labelled(checked_box(x1 - 1, y1 - 1, x2, y2), label, difficult)
