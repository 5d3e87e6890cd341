"""Labels as tools really save them: every variant gives the same boxes, or a message."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dpmjax
from dpmjax import InputError, load_dataset
from dpmjax.cli.main import main
from dpmjax.evaluation.curves import match
from dpmjax.io.files import write_file
from dpmjax.io.images import read_header
from dpmjax.io.layouts import TESTING_SPLITS
from tests.synthetic import voc_xml
from tests.test_datasets import BOX, PASCAL, picture

VOC = voc_xml([("Café", BOX[0], False)])
YOLO = f"1 {30 / 240} {70 / 176} {40 / 240} {100 / 176}\n"
NAMES = "dog\nCafé\n"
CVAT = """<annotations><image name="a.jpg" width="240" height="176">
<box label="Café" xtl="10.00" ytl="20.00" xbr="50.00" ybr="120.00"/><tag label="x"/>
</image></annotations>"""
CVAT_BOX = CVAT.splitlines()[1]
CSV = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,240,176,Café,10,20,50,120\n"
YAML = "path: /gone\ntrain: images/train\nval: images/val\nnames:\n  0: no\n  1: Café\n"


def coco(image=(), annotation=(), **more):
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": "a.jpg", "width": 240, "height": 176, **dict(image)}],
            "categories": [{"id": 3, "name": "Café"}, {"id": 9, "name": "face"}],
            "annotations": [
                {
                    "id": 1,
                    "image_id": 7,
                    "category_id": 3,
                    "bbox": [10, 20, 40, 100],
                    **dict(annotation),
                }
            ],
            **more,
        },
        ensure_ascii=False,
    )


def labelme(**shape):
    rectangle = {"label": "Café", "points": [[50, 120], [10, 20]], "shape_type": "rectangle"}
    point = {"label": "Café", "points": [[5, 5]], "shape_type": "point"}
    fields = {"imagePath": "..\\old\\a.jpg", "imageHeight": 176, "imageWidth": 240}
    return json.dumps({"shapes": [rectangle | shape, point], **fields})


def region(x=10, y=20, width=40, height=100, **more):
    percent = {"x": x / 2.4, "y": y / 1.76, "width": width / 2.4, "height": height / 1.76}
    return percent | {"rectanglelabels": ["Café"], **more}


SIZE = {"original_width": 240, "original_height": 176}


def label_studio(*values, image="/data/upload/3/0a1b2c3d-a.jpg", **task):
    results = [{"id": "r", **SIZE, "value": each} for each in values or [region()]]
    return json.dumps([{"data": {"image": image}, "annotations": [{"result": results}], **task}])


def written(folder, files):
    """Writes text, bytes, or for None a picture."""
    for name, content in files.items():
        if content is None:
            picture(folder / name)
        else:
            write_file(folder / name, content if isinstance(content, bytes) else content.encode())
    return folder


def boxes_in(path, **options):
    return np.concatenate(
        [photo.boxes("CAFÉ")[0] for photo in load_dataset(path, **options).photos]
    )


SAME = {
    "voc beside": {"a.xml": VOC, "a.JPG": None, "._a.xml": "junk"},
    "voc apart": {"annotations/a.XML": VOC, "images/A.png": None},
    "voc stale name": {
        "a.xml": VOC.replace("<size>", "<filename>b.jpg</filename><size>"),
        "a.jpg": None,
        "b.jpg": None,
    },
    "voc named image": {
        "x.xml": VOC.replace("<size>", "<filename>C:\\old\\b</filename><size>"),
        "b.jpg": None,
    },
    "voc upper case": {"a.xml": VOC.upper(), "a.jpg": None},
    "voc no size": {"a.xml": VOC.replace("240", "").replace("176", "0"), "a.jpg": None},
    "voc utf-16": {"a.xml": VOC.encode("utf-16"), "a.jpg": None},
    "voc latin-1": {
        "a.xml": f'\r\n<?xml version="1.0" encoding="ISO-8859-1"?>{VOC}'.encode("latin-1"),
        "a.jpg": None,
    },
    "voc decomposed": {"é.xml": VOC.replace("é", "e\u0301"), "e\u0301.jpg": None},
    "voc split folders": {
        "train/a.xml": VOC,
        "train/a.jpg": None,
        "valid/b.xml": VOC,
        "valid/b.jpg": None,
    },
    "coco beside": {"labels.json": coco(), "a.jpg": None, "report.json": '{"ap": 1, "images": 3}'},
    "coco official": {
        "annotations/instances_train2017.json": coco(),
        "annotations/captions_train2017.json": coco(),
        "annotations/instances_val2017.json": coco(annotations=[]),
        "train2017/a.jpg": None,
        "val2017/a.jpg": None,
    },
    "coco bom": {"l.json": coco().encode("utf-8-sig"), "images/a.jpg": None},
    "coco utf-16": {"l.json": coco().encode("utf-16"), "a.jpg": None},
    "coco text numbers": {
        "l.json": coco(
            {"width": "240"},
            {"image_id": "7", "category_id": 3.0, "bbox": ["1e1", 20.0, " 40", 100]},
        ),
        "a.jpg": None,
    },
    "coco stale path": {
        "l.json": coco({"file_name": "/upload/3/A.JPEG", "width": None}),
        "a.jpg": None,
    },
    "yolo beside": {"a.txt": YOLO, "a.jpg": None, "classes.txt": NAMES, "empty.jpg": None},
    "yolo windows": {
        "labels/a.TXT": f"\ufeff\r\n{YOLO}".replace(" ", "\t").replace("\n", " \r\n"),
        "images/a.jpg": None,
        "classes.txt": f"\ufeff{NAMES}".replace("\n", "\r\n"),
    },
    "yolo one nameless class": {"a.txt": YOLO, "a.jpg": None},
    "yolo confidence": {"a.txt": f"1.0{YOLO[1:-1]} 0.9", "a.jpg": None, "obj.names": NAMES},
    "yolo polygon": {
        "a.txt": f"1 {10 / 240} {20 / 176} {50 / 240} .5 .1 {120 / 176}",
        "a.jpg": None,
    },
    "ultralytics": {
        "data.yaml": YAML,
        "images/train/a.jpg": None,
        "labels/train/a.txt": YOLO,
        "images/val/a.jpg": None,
    },
    "ultralytics without yaml": {
        "images/train/a.jpg": None,
        "labels/train/a.txt": YOLO,
        "images/val/a.jpg": None,
        "labels/val/a.txt": YOLO * 2,
    },
    "roboflow": {
        "data.yaml": "train: ../train/images\nnames: ['dog', 'Café']",
        "train/images/a_jpg.rf.1.jpg": None,
        "train/labels/a_jpg.rf.1.txt": YOLO,
    },
    "darknet": {
        "obj.data": "train = data/train.txt\nnames = data/obj.names",
        "obj.names": NAMES,
        "train.txt": "data/obj/a.jpg\n",
        "obj/a.txt": YOLO,
        "obj/a.jpg": None,
    },
    "cvat": {"annotations.xml": CVAT, "images/a.jpg": None},
    "cvat subsets": {
        "annotations.xml": CVAT.replace(
            "<image ", '<image name="b.jpg" subset="Test"/><image subset="Train" '
        ),
        "images/Train/a.jpg": None,
        "images/Test/a.jpg": None,
    },
    "cvat rotated": {
        "a.xml": CVAT.replace(
            CVAT_BOX, '<box label="Café" xtl="-20" ytl="50" xbr="80" ybr="90" rotation="90"/>'
        ),
        "a.jpg": None,
    },
    "cvat polygon": {
        "a.xml": CVAT.replace(CVAT_BOX, '<polygon label="Café" points="10,20;50,60;30,120"/>'),
        "a.jpg": None,
    },
    "voc backwards": {
        "a.xml": VOC.replace("min>", "@").replace("max>", "min>").replace("@", "max>"),
        "a.jpg": None,
    },
    "voc decimal comma": {"a.xml": VOC.replace(">11<", ">11,0<"), "a.jpg": None},
    "voc double ending": {"a.jpg.xml": VOC, "a.jpg": None},
    "coco fractions": {
        "l.json": coco(annotation={"bbox": [10 / 240, 20 / 176, 40 / 240, 100 / 176]}),
        "a.jpg": None,
    },
    "coco in a wrapping folder": {"export/l.json": coco(), "export/images/a.jpg": None},
    "yolo decimal comma": {"a.txt": YOLO.replace(".", ","), "a.jpg": None},
    "yolo commas": {"a.txt": YOLO.replace(" ", ","), "a.jpg": None},
    "yolo named class": {"a.txt": f"Café{YOLO[1:]}", "a.jpg": None},
    "yolo key points": {"a.txt": f"{YOLO[:-1]} .1 .3 2 0 0 0", "a.jpg": None},
    "yolo beside a heic": {"a.txt": YOLO, "a.jpg": None, "a.HEIC": "junk"},
    "yolo names in a yaml": {"a.txt": YOLO, "a.jpg": None, "x.yaml": "names: [dog, Café]"},
    "yaml with carriage returns": {
        "data.yaml": YAML.replace("\n", "\r").replace("images/val", "~"),
        "images/train/a.jpg": None,
        "labels/train/a.txt": f"{YOLO}0 .5 .5 .1 .1",
    },
    "prefix on the photo": {"labels/a.txt": YOLO, "images/0a1b2c3d-a.jpg": None},
    "coco blank box": {
        "l.json": coco(annotation={"bbox": [0] * 4, "segmentation": [[10, 20, 50, 20, 50, 120]]}),
        "a.jpg": None,
    },
    "labelme": {"a.json": labelme(), "a.jpg": None},
    "labelme polygon": {
        "labels/a.json": labelme(points=[[10, 20], [50, 60], [30, 120]], shape_type="polygon"),
        "images/a.jpg": None,
    },
    "label studio": {"project-1.json": label_studio(), "a.jpg": None},
    "label studio turned": {
        "l.json": label_studio(region(50, 20, 100, 40, rotation=90)),
        "a.jpg": None,
    },
    "label studio two results": {
        "l.json": label_studio(
            region(rectanglelabels=[]), region(rectanglelabels=[], labels=["Café"])
        ),
        "a.jpg": None,
    },
    "label studio local files": {
        "l.json": label_studio(image="/data/local-files/?d=my%20set/a%201.jpg"),
        "my set/a 1.jpg": None,
    },
    "label studio min": {
        "l.json": json.dumps([{"image": "s3://x/a.jpg", "label": [region(**SIZE)]}]),
        "a.jpg": None,
    },
    "csv": {"labels.csv": CSV, "images/a.jpg": None},
    "csv from a spreadsheet": {
        "l.csv": f"\ufeffsep=;\nMy boxes\n\n{CSV.replace(',', ';')};;;\n".replace(";10;", ";10,0;"),
        "a.jpg": None,
    },
    "csv reordered": {
        "l.csv": 'X Min, xmax,ymin,ymax,label,"image"\r10, 50,20,120,Café,a',
        "a.jpg": None,
    },
    "penn-fudan": {
        "Annotation/a.txt": PASCAL.replace("PASperson", "Café").encode("latin-1"),
        "PNGImages/a.png": None,
        "PedMasks/a.png": None,
        "readme.txt": "1. Hi",
    },
}


@pytest.mark.parametrize("variant", SAME)
def test_every_variant_gives_the_same_box(tmp_path, variant):
    np.testing.assert_allclose(boxes_in(written(tmp_path, SAME[variant])), BOX, atol=1e-6)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": VOC.encode("latin-1")}, "a.xml: not valid XML"),
        ({"a.xml": VOC.replace(">11<", ">1,100<")}, "a.xml: <xmin> of a Café is '1,100'"),
        ({"a.xml": VOC.replace(">11<", ">1e99<")}, "a.xml: a box at .* wide"),
        ({"a.xml": VOC.replace("<size>", "<b>" * 99)}, "a.xml: XML may be nested at most 64"),
        ({"a.xml": VOC, "a.png": None}, "could be .*a.jpg or .*a.png"),
        ({"b.xml": VOC}, "missing from .*--images.*b.xml"),
        ({"l.json": coco()[:-3]}, "l.json: not valid JSON"),
        ({"l.json": coco().encode("latin-1")}, "l.json: its text is not UTF-8"),
        ({"l.json": '{"images": ' + "[" * 10**6}, "l.json: its JSON is nested too deeply"),
        ({"l.json": coco(annotation={"image_id": 8})}, "image_id 8, which no image has"),
        ({"l.json": coco(annotation={"category_id": 0})}, "category_id 0, which no category has"),
        ({"l.json": coco(annotation={"bbox": [1, 2, 3]})}, "no bbox of four numbers"),
        ({"l.json": coco(images=[{"id": 1, "a": 1}, {"id": 1}])}, "have the id 1"),
        ({"a.txt": "0 30 70 40 100"}, "a.txt: the line with .* is not in fractions"),
        ({"l.csv": "filename,xmin,ymin,xmax\na.jpg,1,2,3"}, "one column named ymax"),
        ({"l.csv": CSV.replace(",50,", ",5,0,")}, "a.jpg of .*l.csv: a row has 9 fields"),
        ({"a.json": labelme()[:-9]}, "a.json: not valid JSON"),
        ({"l.json": label_studio(annotations=[])}, "never annotated"),
        ({"a.txt": YOLO.encode("utf-16")}, "a.txt: its text is not UTF-8"),
        ({"a.txt": "0 .5 .5"}, "a.txt: a line has 3 fields"),
        ({"a.txt": YOLO, "classes.txt": "dog"}, "a.txt: a line has the class 1, and 1 are named"),
        ({"data.yaml": "names: [a\ntrain: x"}, "data.yaml: not valid YAML"),
        ({"data.yaml": "names: [a]\ntrain: gone"}, "its train split, gone, does not exist"),
        ({"v.xml": "<annotations><track/></annotations>"}, "v.xml: it holds tracks"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(written(tmp_path, {"a.jpg": None} | files))


@settings(max_examples=150)
@given(st.sampled_from(sorted(SAME)), st.data())
def test_a_mangled_file_never_gives_a_traceback(tmp_path_factory, variant, data):
    files = dict(SAME[variant])
    name = data.draw(st.sampled_from([name for name, content in files.items() if content]))
    content = files[name] if isinstance(files[name], bytes) else files[name].encode()
    start, length = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 6))
    patch = data.draw(
        st.sampled_from([b"", b"-", b"\0", b"\xff", b"null", b"[]", b"1e999", b'"', b"\n", b"{}"])
    )
    files[name] = content[:start] + patch + content[start + length :]
    with contextlib.suppress(InputError):
        assert np.isfinite(boxes_in(written(tmp_path_factory.mktemp("data"), files))).all()


@given(
    corner=st.tuples(st.floats(-5, 200), st.floats(-5, 150)),
    size=st.tuples(st.floats(7, 60), st.floats(1, 60)),
    spelling=st.sampled_from(["{!r}", "{:.6f}", "{:+.7e}", "{:.7E}"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_box_survives_any_spelling(tmp_path_factory, corner, size, spelling, end):
    (x, y), (width, height), spell = corner, size, spelling.format
    edges = {"ymax": y + height, "xmin": x + 1, "xmax": x + width, "ymin": y + 1}
    tags = end.join(f"<{name}> {spell(value)}</{name}>" for name, value in edges.items())
    body = f"<bndbox>{tags}</bndbox><name>café</name>"
    fractions = (x + width / 2) / 240, (y + height / 2) / 176, width / 240, height / 176
    for files in (
        {"a.xml": f"<annotation><object>{body}</object></annotation>"},
        {"a.txt": f"0 {' '.join(map(spell, fractions))}{end}{end}"},
        {"a.json": coco(annotation={"bbox": [spell(value) for value in (*corner, *size)]})},
    ):
        folder = written(tmp_path_factory.mktemp("data"), files | {"a.jpg": None})
        np.testing.assert_allclose(boxes_in(folder), [[x, y, x + width, y + height]], atol=1e-3)


@pytest.mark.parametrize("other", ["coco", "yolo", "cvat"])
@pytest.mark.parametrize("named", [False, True])
def test_four_real_exports_give_the_same_boxes_within_a_pixel(shared, other, named):
    images = shared / "formats/images" if named else None
    voc, data = (load_dataset(shared / "formats" / name, images=images) for name in ("voc", other))
    assert len(voc) == len(data) == 100 and voc.labels == data.labels
    photos = {photo.path.name: photo for photo in data.photos}
    for photo in voc.photos:
        for label in voc.labels:
            ours, theirs = photo.boxes(label)[0], photos[photo.path.name].boxes(label)[0]
            assert len(ours) == len(theirs)
            assert (abs(ours[:, None] - theirs).max(axis=-1).min(axis=1, initial=99) <= 1.001).all()


def test_valid_is_val_and_unlabelled_images_are_counted(tmp_path):
    folder = written(tmp_path, SAME["voc split folders"] | {"valid/c.jpg": None})
    data = load_dataset(folder, prefer=TESTING_SPLITS)
    assert (data.split, len(data), data.notes) == (
        "val",
        1,
        (f"1 photo has no labels, and is left out: {folder}/valid/c.jpg",),
    )


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_shape_from_the_header_is_the_shape_as_shown(tmp_path, ending, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (30, 20)).save(path := tmp_path / f"a.{ending}", exif=exif)
    assert (
        read_header(path).shape
        == dpmjax.read_image(path).shape[:2]
        == ((30, 20) if orientation == 6 else (20, 30))
    )


def test_crowds_and_ignored_boxes_are_not_objects(tmp_path):
    for flag, counts in [("iscrowd", (0, 1)), ("ignore", (1, 0))]:
        data = load_dataset(
            written(tmp_path, {"l.json": coco(annotation={flag: True}), "a.jpg": None})
        )
        assert (len(data.photos[0].objects), len(data.photos[0].crowds), data.count("café")) == (
            *counts,
            0,
        )
    found, none = np.array([[12.0, 22, 20, 40], [45, 22, 80, 40]]), np.zeros((0, 4))
    judged = match(found, np.array([2.0, 1]), none, np.zeros(0, bool), np.array(BOX))
    assert judged.scores.tolist() == [1]


def test_coco_results_get_our_ap_from_pycocotools(shared, tmp_path, capsys):
    content = json.loads((shared / "formats/coco/instances_default.json").read_text())
    for record in [each for each in content["annotations"] if each["category_id"] == 1][::5]:
        record["iscrowd"] = 1
    labels, results, report = (
        tmp_path / name for name in ("l.json", "results.json", "report.json")
    )
    labels.write_text(json.dumps(content))
    command = [
        "evaluate",
        f"--data={labels}",
        f"--images={shared / 'formats/images'}",
        "--model=person-cf",
        "--method=cf",
    ]
    assert (
        main([*command, f"--coco_results={results}", f"--output={report}", "--threshold=-1"]) == 0
    )
    truth = COCO(labels)
    judge = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    judge.params.catIds, judge.params.iouThrs, judge.params.recThrs = (
        [1],
        np.array([0.5]),
        np.arange(11) / 10,
    )
    judge.evaluate()
    judge.accumulate()
    ours = json.loads(report.read_text())["classes"][0]["ap_11_point"]
    assert (
        ours == pytest.approx(judge.eval["precision"][0, :, 0, 0, -1].mean(), abs=1e-6)
        and ours > 0.1
    )

    shutil.copy(labels, tmp_path / "before")
    assert (
        main([*command, f"--coco_results={labels}"]) == 1
        and "left alone" in capsys.readouterr().err
    )
    assert labels.read_bytes() == (tmp_path / "before").read_bytes()
