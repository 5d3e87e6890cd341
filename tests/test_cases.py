"""Small inputs shaped like real exports, each with the result that it must give."""

import json
import re

import numpy as np
import pytest

import dpmjax
from dpmjax import InputError, load_dataset
from dpmjax.io.layouts import TESTING_SPLITS

KITE = ("kite", 10, 8, 40, 32)
FACE = ("face", 10, 10, 50, 50)
WIDE = ("face", 30, 50, 130, 70)
NAMELESS = ("", *KITE[1:])


def kites(*names):
    return {name: [KITE] for name in names}


# The folder, with a split after a space; the boxes of each photo; and a part of each note.
READ = [
    ("classes-blank-line", {"a.png": [KITE, ("1", 60, 48, 80, 64)]}, ["name is blank"]),
    ("coco-negative-width", kites("a.png", "b.png"), ["backwards.*b.png"]),
    ("coco-polygon-no-bbox", kites("a.png"), []),
    ("coco-rle-iscrowd", kites("images/a.png", "images/b.png"), ["2 masks .*iscrowd"]),
    ("coco-same-name-other-folder", kites("images/day/a.png"), ["missing.*night/a.png"]),
    (
        "cvat-one-ellipse",
        {"images/a.png": [KITE], "images/b.png": [KITE, ("ball", 61, 41, 79, 59)]},
        [],
    ),
    ("cvat-ultralytics-validation val", kites("images/Validation/b.png"), []),
    ("cvat-voc-subfolders", kites("JPEGImages/day/a.png", "JPEGImages/night/a.png"), []),
    ("cvat-yolo-nested-no-images", kites("photos/set1/images/train/a.png"), []),
    ("dlib-utf8-filename", {"café.png": [NAMELESS]}, []),
    ("dlib-utf8-label", {"a.png": [("lápiz", *KITE[1:])]}, []),
    ("exif-yolo-raw-labels", {"a.jpg": [("kite", 8, 10, 32, 40)]}, ["1 photo .*--ignore_exif"]),
    ("fiftyone-voc", kites("data/a.png"), []),
    ("fiftyone-yolov4", kites("data/a.png"), ["skipped.*images.txt"]),
    ("labelme-json", kites("a.png"), []),
    ("labelstudio-json", kites("images/a.png"), []),
    ("ls-hash-prefix", kites("photos/a.png"), ["another name"]),
    ("ls-percent-names", kites("images/a.png", "images/café 1.png"), ["another name"]),
    ("one-photo-missing", kites("img/a.png", "img/b.png"), ["missing.*c.png of .*train.txt"]),
    ("tf-csv", kites("a.png"), []),
    ("truncated-jpeg", kites("a.png", "b.jpg"), []),
    ("via-coco-null-category", kites("a.png", "b.png"), ["no category"]),
    ("voc-annots-folder", kites("images/a.png"), []),
    ("voc-own-list night_val", {"JPEGImages/a.jpg": [WIDE]}, []),
    ("voc-split-subfolders train", kites("images/train/a.png"), []),
    ("voc-split-subfolders val", kites("images/val/b.png"), []),
    ("voc-vott face_train", {"JPEGImages/a.jpg": [WIDE]}, []),
    ("yaml-image-folder", kites("image/a.png", "image/b.png"), []),
    ("yaml-list-of-images", kites("images/train/a.png"), []),
    ("yaml-nc-only", {"images/train/a.png": [NAMELESS]}, ["no file names the class"]),
    (
        "yaml-one-source-without-labels",
        kites("train/images/a.png", "train/images/b.png", "more/images/c.png", "more/images/d.png"),
        [],
    ),
    ("yaml-splits-collapse train", kites("images/train/a.png"), ["elsewhere"]),
    ("yaml-splits-collapse val", kites("images/val/b.png"), ["elsewhere"]),
    ("yolo-avif-heic", kites("images/train/a.png", "images/train/b.avif"), []),
    ("yolo-duplicates", kites("a.png"), ["1 box repeats"]),
    (
        "yolo-list-in-subfolder",
        {f"{name}.jpg": [FACE] for name in ("old/images/a", "new/images/b", "new/images/c")},
        [],
    ),
    ("yolo-loose-subfolders", kites("images/a.png", "images/day2/b.png", "images/day2/c.png"), []),
    ("yolo-names-root-split-folders val", {"val/images/c.png": [("bird", *KITE[1:])]}, []),
    ("yolo-obb-labeltxt", kites("train/images/a.png"), []),
    (
        "yolo-photo-named-license",
        {f"images/{n}.png": [("plate", *KITE[1:])] for n in ("car_1", "license_1", "license_2")},
        [],
    ),
    (
        "yolo-pose-no-yaml",
        {"images/a.jpg": [("", 64, 36, 96, 84)]},
        ["no file names the class", "key points"],
    ),
    ("yolo-stray-notes", kites("a.png"), ["skipped.*todo.txt"]),
]


@pytest.fixture(scope="module")
def cases(shared):
    return shared.parent / "cases"


def boxes_of(photo):
    return [(each.label, *map(round, each.box)) for each in photo.objects]


@pytest.mark.parametrize(("case", "expected", "notes"), READ, ids=[case for case, *_ in READ])
def test_what_is_read_and_noted(cases, case, expected, notes):
    name, *split = case.split()
    images = cases / name / "photos"
    data = load_dataset(cases / name, *split, images=images if images.exists() else None)
    read = {str(p.path.relative_to(cases / name)): boxes_of(p) for p in data.photos}
    assert read == expected and len(data.notes) == len(notes)
    assert all(map(re.search, notes, data.notes))
    assert all(photo.read().any() for photo in data.photos)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("opencv-info-dat", "OpenCV's list"),
        ("voc-gb2312", "gb2312.*save it as UTF-8"),
        ("voc-gbk-undeclared", "not UTF-8"),
        ("zip", "unpack it"),
        ("zip/export.zip", "unpack it"),
    ],
)
def test_what_is_refused_by_its_cause(cases, case, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(cases / case)


@pytest.mark.parametrize(
    ("case", "missing"),
    [("yolo-missing-test-tail", True), ("yolo-roboflow-no-test", True), ("yolo-test-null", False)],
)
def test_a_default_split_moves_on_but_a_named_one_does_not(cases, case, missing):
    data = load_dataset(cases / case, prefer=TESTING_SPLITS)
    assert (data.split, len(data)) == ("val", 1)
    assert ["test split" in each and "val is taken" in each for each in data.notes] == [
        True
    ] * missing
    with pytest.raises(InputError, match="test"):
        load_dataset(cases / case, "test")


@pytest.mark.parametrize(
    "case", ["dlib-exif", "exif-3-raw-labels", "exif-6-raw-labels", "exif-yolo-raw-labels"]
)
def test_boxes_drawn_on_stored_pixels_cover_their_patch(cases, case):
    data = load_dataset(cases / case, ignore_exif="yolo" in case)
    for photo in data.photos:
        [(_, x1, y1, x2, y2)], red = boxes_of(photo), photo.read()[..., 0] > 200
        assert red[y1:y2, x1:x2].mean() > 0.9 and red[y1:y2, x1:x2].sum() > 0.8 * red.sum()
    assert "EXIF" in data.notes[0]


@pytest.mark.parametrize("name", ["coco.json", "a.xml", "cvat.xml"])
def test_a_turned_box_is_the_same_in_each_of_cvats_exports(cases, name):
    [photo] = load_dataset(cases / "rotated-cvat" / name).photos
    assert boxes_of(photo) == [("face", 70, 10, 90, 110)]


def test_a_linked_subfolder_is_read(cases):
    data = load_dataset(cases / "yolo-symlinked-subfolder")
    assert [(p.path.name, boxes_of(p)) for p in data.photos] == [*kites("a.png", "b.png").items()]


def test_odd_tags_and_tiffs_show_the_right_picture(cases):
    good = dpmjax.read_image(cases / "odd-exif/good.jpg")
    odd = [dpmjax.read_image(path) for path in (cases / "odd-exif").glob("exif-*")]
    np.testing.assert_array_equal(odd, [np.rot90(good, -1)] * 5)
    first, *others = map(dpmjax.read_image, (cases / "turned-tiffs").glob("raw-*"))
    np.testing.assert_array_equal(others, [first] * 3)
    assert first.shape == (50, 30, 3) and dpmjax.read_image(cases / "turned-tiffs/int32.tif").any()


def test_a_face_is_found_in_grey_that_uses_little_of_its_range(cases, cli):
    rows = json.loads(cli("detect", cases / "grey16-low-range", "--model=face")[1])
    np.testing.assert_allclose([row["box"] for row in rows], [[78, 61, 170, 148]] * 2, atol=4)


def test_commands_on_the_remaining_cases(cases, cli, tmp_path):
    status, _, err = cli("show", cases / "opencv-dpm-xml/model.xml")
    assert status == 1 and "OpenCV's XML is not read" in err and ".mat" in err
    status, _, err = cli("train", f"--data={cases}/crops-no-negatives", "--label=x", "--workdir=w")
    assert status == 1 and "add photos without the object" in err and "round" not in err.split()
    partly = f"--data={cases}/voc-test-partly-annotated"
    status, out, _ = cli("evaluate", partly, "--model=face", "--voc_results=v", "--threshold=-9")
    lines = (tmp_path / "v/comp3_det_test_face.txt").read_text().splitlines()
    assert status == 0 and "face: 1 images" in out
    assert {line.split()[0] for line in lines} == {"2008_000001", "2008_000004"}


def test_a_phones_largest_photo_is_trained_on(cases):
    config = dpmjax.TrainConfig(rounds=0, mining_steps=1, mining_scales=1, box_regression=False)
    model = dpmjax.train(cases / "photo-64mp", "kite", config, quiet=True)
    assert len(model.trained_on) == 2 * dpmjax.io.provenance.DIGITS
