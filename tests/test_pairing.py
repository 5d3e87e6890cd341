"""Every file of a data set is paired rightly, or else counted and named."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dpmjax import InputError, load_dataset
from dpmjax.io.layouts import TESTING_SPLITS
from tests.synthetic import voc_xml
from tests.test_formats import VOC, YAML, YOLO, coco, label_studio, written
from tests.test_images import tagged


def read(folder, *split, **options):
    """Returns how many boxes each photo has, and the notes with short paths."""
    data = load_dataset(folder, *split, **options)
    counts = {str(p.path.resolve().relative_to(folder)): len(p.objects) for p in data.photos}
    return counts, "\n".join(data.notes).replace(f"{folder}/", "")


def labels_for(kind, photos):
    """Gives the photo with number n a box that starts at x = n."""
    if kind == "coco":
        images = [{"id": n, "file_name": f"{name}.jpg"} for name, n in photos.items()]
        boxes = [{"image_id": n, "bbox": [n, 5, 20, 20]} for n in photos.values()]
        return {"labels.json": json.dumps({"images": images, "annotations": boxes})}
    if kind == "csv":
        rows = "".join(f"{name}.jpg,x,{n},5,99,25\n" for name, n in photos.items())
        return {"labels.csv": f"filename,class,xmin,ymin,xmax,ymax\n{rows}"}
    if kind == "voc":
        return {f"ann/{k}.xml": voc_xml([("x", (n, 5, 99, 25), False)]) for k, n in photos.items()}
    rows = {f"labels/{k}.txt": f"0 {(n + 12) / 240} .5 .1 .1" for k, n in photos.items()}
    return rows | {"classes.txt": "x"}


@given(st.sampled_from(["coco", "csv", "voc", "yolo"]), st.integers(0, 10**6))
def test_namesakes_keep_their_own_boxes_and_every_loss_is_named(tmp_path_factory, kind, seed):
    rng, folder = random.Random(seed), tmp_path_factory.mktemp("data")
    names = [f"{place}{stem}" for place in ("", "day/", "night/", "day/late/") for stem in "abc"]
    numbers = {name: number for number, name in enumerate(names)}
    # One pair in each folder is whole. Of the others, a photo or its labels may be missing.
    shown, labelled = ({n for n in names if n[-1] == "a" or rng.random() < 0.7} for _ in range(2))
    files = labels_for(kind, {name: numbers[name] for name in sorted(labelled)})
    data = load_dataset(written(folder, files | {f"images/{n}.jpg": None for n in shown}))
    found = {
        str(p.path.relative_to(folder / "images").with_suffix("")): round(p.objects[0].box[0])
        for p in data.photos
        if p.objects
    }
    assert found == {name: numbers[name] for name in shown & labelled}
    assert sum(len(note.cases) for note in data.notes) == len(shown ^ labelled)


def test_photos_without_a_yolo_file_are_background_unless_their_file_is_bad(tmp_path):
    files = {
        "a.txt": YOLO,
        "b.txt": "",
        "d.txt": YOLO.encode("utf-16"),
        "e.txt": "a kite",
        "f.txt": YOLO,
    }
    counts, notes = read(written(tmp_path, files | {f"{n}.jpg": None for n in "abcde"}))
    assert counts == {"a.jpg": 1, "b.jpg": 0, "c.jpg": 0, "e.jpg": 0}
    assert [p.exhaustive for p in load_dataset(tmp_path).photos] == [True, True, True, False]
    for part in (
        "counts as background: c.jpg",
        "d.txt: its text is not",
        "e.txt: a field",
        ": f.txt",
    ):
        assert part in notes


@pytest.mark.parametrize(
    "files",
    [
        {"annotations/train.json": coco(), "annotations/val.json": coco()},
        {"annotations/train/a.xml": VOC, "annotations/val/a.xml": VOC},
        {"labels/train/a.txt": YOLO, "labels/val/a.txt": YOLO},
        {"labels/train/a.txt": YOLO, "labels/val/a.txt": YOLO, "data.yaml": YAML},
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_a_split_never_gets_the_photo_of_another(tmp_path, files, named):
    written(tmp_path, files | {"images/train/a.jpg": None})
    images = tmp_path / "images" if named else None
    assert read(tmp_path, "train", images=images)[0] == {"images/train/a.jpg": 1}
    with pytest.raises(InputError, match=r"missing|does not exist"):
        load_dataset(tmp_path, "val", images=images)


@pytest.mark.parametrize("yaml", [{}, {"set/data.yaml": YAML}])
def test_splits_that_share_a_folder_of_photos_stay_apart(tmp_path, yaml):
    labels = {"set/labels/train/a.txt": YOLO, "set/labels/val/b.txt": YOLO}
    written(tmp_path, labels | yaml | {f"photos/{name}.jpg": None for name in "abc"})
    for split, name in [("train", "a.jpg"), ("val", "b.jpg")]:
        data = load_dataset(tmp_path / "set", split, images=tmp_path / "photos")
        assert [photo.path.name for photo in data.photos] == [name]


@pytest.mark.parametrize(
    "config",
    ["path: ../data\ntrain: images/train", "train: {}/data/images/train", "train: list.txt"],
)
@pytest.mark.parametrize("named", ["code", "code/x.yaml"])
def test_a_yaml_may_lead_out_of_its_folder(tmp_path, config, named):
    files = {"data/images/train/a.jpg": None, "data/labels/train/a.txt": YOLO}
    files["code/x.yaml"] = config.format(tmp_path) + "\nnames: [dog, kite]"
    files["code/list.txt"] = f"{tmp_path}/data/images/train/a.jpg"
    assert load_dataset(written(tmp_path, files) / named).count("kite") == 1


@pytest.mark.parametrize("named", ["labels/train", "labels", "labels/train/a.txt"])
def test_a_folder_of_labels_finds_the_photos_and_names_beside_it(tmp_path, named):
    files = {"labels/train/a.txt": YOLO, "classes.txt": "dog\nkite", "images/train/a.jpg": None}
    data = load_dataset(written(tmp_path, files | {"images/val/a.jpg": None}) / named)
    assert [(p.path.parent.name, p.objects[0].label) for p in data.photos] == [("train", "kite")]


def test_a_class_with_no_name_is_any_class_only_if_no_split_has_another(tmp_path):
    files = {"train/a.txt": f"{YOLO}0{YOLO[1:]}", "val/b.txt": YOLO}
    data = load_dataset(written(tmp_path, files | {"train/a.jpg": None, "val/b.jpg": None}), "val")
    assert (data.count("1"), data.count("0")) == (1, 0)


def test_labels_outside_the_split_folders_are_counted(tmp_path):
    names = ("train/a", "test/b", "more/c")
    written(tmp_path, {f"{n}.xml": VOC for n in names} | {f"{n}.jpg": None for n in names})
    counts, notes = read(tmp_path)
    assert counts == {"train/a.jpg": 1} and "--split=all takes every file: more/c.xml" in notes
    assert len(read(tmp_path, "all")[0]) == 3 and read(tmp_path, "more")[0] == {"more/c.jpg": 1}


def test_each_splits_folder_may_have_a_format_of_its_own(tmp_path):
    files = {"train/a.xml": VOC, "test/l.json": coco(), "train/a.jpg": None, "test/a.jpg": None}
    for split in ("train", "test"):
        assert read(written(tmp_path, files), split) == ({f"{split}/a.jpg": 1}, "")


def test_a_table_of_numbers_is_not_taken_for_the_labels(tmp_path):
    files = {"losses.txt": "1 0.5 0.4 0.3 0.2", "day/a.xml": VOC, "day/a.jpg": None}
    counts, notes = read(written(tmp_path, files))
    assert counts == {"day/a.jpg": 1} and "losses.txt" in notes


def test_labels_from_an_odd_folder_are_named(tmp_path):
    files = {"labels/a.txt": YOLO, "runs/labels/b.txt": YOLO, "runs/labels/a.txt": YOLO * 2}
    notes = read(written(tmp_path, files | {"images/a.jpg": None, "images/b.jpg": None}))[1]
    assert "images/b.jpg with runs/labels/b.txt" in notes and "runs/labels/a.txt (not" in notes


def test_a_devkits_ids_may_repeat_in_its_splits_or_end_in_a_number(tmp_path):
    for split, xml in [("train", VOC), ("val", voc_xml([]))]:
        files = {f"Annotations/{split}/a 1.xml": xml, f"JPEGImages/{split}/a 1.jpg": None}
        written(tmp_path, files | {f"ImageSets/Main/{split}.txt": "a 1"})
    assert read(tmp_path, "train") == ({"JPEGImages/train/a 1.jpg": 1}, "")
    assert read(tmp_path, "val") == ({"JPEGImages/val/a 1.jpg": 0}, "")


def test_a_list_that_was_split_in_two_finds_the_photos_that_the_other_lacks(tmp_path):
    files = {"train.json": coco(), "val.json": coco({"file_name": "b.jpg"})}
    counts, notes = read(
        written(tmp_path, files | {"train/a.jpg": None, "train/b.jpg": None}), "val"
    )
    assert counts == {"train/b.jpg": 1} and "another name or folder" in notes


@pytest.mark.parametrize("test", [{"images/test/.keep": ""}, {"images/test/c.jpg": None}])
def test_evaluate_moves_on_from_a_test_split_with_no_photos_or_boxes(cli, tmp_path, test):
    files = {"data.yaml": f"test: images/test\n{YAML}", "labels/val/a.txt": YOLO}
    written(tmp_path, files | test | {"images/val/a.jpg": None})
    status, out, err = cli("evaluate", "--data=.", "--model=face", "--label=café")
    assert status == 0 and "the split val" in out and "so val is taken" in err
    assert cli("evaluate", "--data=.", "--model=face", "--label=café", "--split=test")[0] == 1


def test_a_stray_file_of_another_format_does_not_stand_for_the_set(tmp_path):
    files = {"a.txt": YOLO, "b.txt": YOLO, "b.xml": VOC, "a.jpg": None, "b.jpg": None}
    counts, notes = read(written(tmp_path, files))
    assert len(counts) == 2 and "1 file of VOC labels is left out" in notes


def test_a_lone_training_split_is_said_to_stand_in_for_a_test(tmp_path):
    written(tmp_path, {"train/a.xml": VOC, "train/a.jpg": None})
    assert "so train is taken" in read(tmp_path, prefer=TESTING_SPLITS)[1]


def test_one_damaged_file_of_either_kind_costs_one_photo(tmp_path):
    labels = {"a.xml": VOC, "b.xml": VOC[:-30], "c.xml": "", "d.xml": VOC}
    counts, notes = read(
        written(tmp_path, labels | dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | {"d.jpg": "?"})
    )
    assert counts == {"a.jpg": 1}
    assert all(part in notes for part in ("b.xml: not valid", "c.xml: not valid", "d.jpg: not an"))


def test_label_studios_skipped_tasks_are_not_background(tmp_path):
    tasks = [
        label_studio(image="a.jpg"),
        label_studio(image="b.jpg", annotations=[{"result": []}]),
        label_studio(image="c.jpg", annotations=[{"result": [], "was_cancelled": True}]),
    ]
    export = json.dumps([task for each in tasks for task in json.loads(each)])
    counts, notes = read(written(tmp_path, {"l.json": export} | {f"{n}.jpg": None for n in "abc"}))
    assert counts == {"a.jpg": 1, "b.jpg": 0} and "c.jpg of l.json: the task was skipped" in notes


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["voc", "yolo"])
def test_a_box_on_the_stored_pixels_follows_every_orientation(tmp_path, orientation, kind):
    stored = np.zeros((176, 240), np.uint8)
    stored[20:120, 10:50] = 255
    Image.fromarray(stored).save(tmp_path / "a.png", exif=tagged(orientation))
    written(tmp_path, {"a.xml": VOC} if kind == "voc" else {"a.txt": YOLO})
    [photo] = load_dataset(tmp_path, ignore_exif=True).photos
    rows, columns = np.nonzero(photo.read()[..., 0])
    patch = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    np.testing.assert_allclose(photo.objects[0].box, patch, atol=1e-6)


def test_labels_that_follow_exif_are_left_as_they_are(tmp_path):
    for name, size, orientation in [("a", (176, 240), 6), ("b", (240, 176), 3)]:
        Image.new("L", size).save(tmp_path / f"{name}.png", exif=tagged(orientation))
    data = load_dataset(written(tmp_path, {"a.xml": VOC, "b.xml": VOC}))
    assert [p.objects[0].box for p in data.photos] == [(10, 20, 50, 120)] * 2 and not data.notes


def test_inspect_shows_every_case_where_other_commands_name_three(cli, tmp_path):
    files = {"images/train/a.jpg": None, "labels/train/a.txt": YOLO, "data.yaml": YAML}
    written(tmp_path / "set", files | {f"images/train/empty{n}.jpg": None for n in range(5)})
    status, out, _ = cli("inspect", "--data=set", "--draw=set/drawn")
    assert status == 0 and "set: YOLO" in out and "train: 6 photos, 5 of them background" in out
    assert "café 1 1 0 100, 100, 100 40, 40, 40" in " ".join(out.split())
    assert out.count("empty") == 5 and "its val split, images/val, does not exist" in out
    assert np.asarray(Image.open(tmp_path / "set/drawn/a.detected.jpg"))[70, 10].max() > 100
    err = cli("evaluate", "--data=set", "--model=face")[2]
    assert "5 photos have no label file" in err and err.count("train/empty") == 3
    assert "6 drawings that dpmjax made are skipped" in err
