import pytest
from PIL import Image

from dpmjax import InputError, load_dataset
from dpmjax.io.files import write_file
from dpmjax.io.layouts import TESTING_SPLITS
from tests.synthetic import voc_xml

PASCAL = """# PASCAL Annotation Version 1.00

Image filename : "Train/pos/a.png"
Image size (X x Y x C) : 240 x 176 x 3
Database : "The INRIA Rhône-Alpes Annotated Person Database"
Objects with ground truth : 1 { "PASperson" }

# Top left pixel co-ordinates : (0, 0)

Center point on object 1 "PASperson" (X, Y) : (30, 25)
Bounding box for object 1 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (10, 20) - (49, 119)
"""
DLIB = """<dataset><images><image file='sub\\a.png'>
<box top='20' left='10' width='40' height='100'/>
<box top='1' left='2' width='3' height='4' ignore='1'><label>Person</label></box>
<box top='5' left='6' width='7' height='8'><label>dog</label></box>
</image></images></dataset>"""
VOC = voc_xml([("Person", (10, 20, 50, 120), False), ("dog", (6, 5, 13, 13), True)])
BOX = [[10, 20, 50, 120]]


def picture(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (240, 176)).save(path)


def inria(folder, text=PASCAL):
    picture(folder / "Train/pos/a.png")
    picture(folder / "Train/neg/b.jpg")
    write_file(folder / "Train/annotations/a.txt", text.encode("latin-1"))
    return folder


def dlib(folder, text=DLIB):
    picture(folder / "sub/a.png")
    write_file(folder / "training.xml", text.encode())
    return folder / "training.xml"


def voc(folder, text=VOC):
    picture(folder / "VOC2009/JPEGImages/a.jpg")
    write_file(folder / "VOC2009/Annotations/a.xml", text.encode())
    for name, content in [("train", "\ufeffa\r\n\r\n"), ("val", "a"), ("dog_train", "a  1")]:
        write_file(folder / f"VOC2009/ImageSets/Main/{name}.txt", content.encode())
    return folder


def clear_boxes(path, **options):
    boxes, difficult = load_dataset(path, **options).photos[0].boxes("person")
    return boxes[~difficult].tolist()


@pytest.mark.parametrize(
    ("write", "text"),
    [
        (inria, PASCAL),
        (inria, PASCAL.replace("\n", "\r\n")),
        (inria, PASCAL.replace("PASperson", "PASpersonWalking")),
        (
            inria,
            PASCAL.replace("(0, 0)", "(1, 1)").replace("(10, 20) - (49, 119)", "(11,21)-(50,120)"),
        ),
        (dlib, DLIB),
        (dlib, "\ufeff" + DLIB.replace("'40'", "' 40.0 '")),
        (voc, VOC),
        (voc, VOC.replace("<difficult>0</difficult>", "").replace(">11<", ">11.0<")),
        (
            voc,
            VOC.replace(
                "<name>P", "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><name>P"
            ),
        ),
    ],
)
def test_every_format_gives_the_same_half_open_box(tmp_path, write, text):
    assert clear_boxes(write(tmp_path, text)) == BOX


@pytest.mark.parametrize(
    ("write", "text", "cause"),
    [
        (inria, PASCAL.replace("(10, 20)", "(10; 20)"), "a.txt: cannot read the box"),
        (inria, PASCAL[: PASCAL.index("Bounding")], "a.txt: it announces 1 objects but has 0"),
        (dlib, DLIB[:-9], "training.xml: not valid XML"),
        (dlib, DLIB.replace("a.png", "gone.png"), "is missing from .*gone.png"),
        (dlib, "<svg/>", "not a known layout"),
    ],
)
def test_a_bad_annotation_is_named_with_its_cause(tmp_path, write, text, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(write(tmp_path, text))


@pytest.mark.parametrize(
    ("write", "text", "cause"),
    [
        (dlib, DLIB.replace("'40'", "'1,234'"), "width is '1,234'"),
        (voc, VOC.replace(">11<", ">nan<"), "a.xml: <xmin> of a Person is 'nan'"),
        (voc, VOC.replace("<xmin>11</xmin>", ""), "a.xml: <xmin> of a Person is missing"),
    ],
)
def test_one_bad_box_is_named_and_its_photo_gives_no_background(tmp_path, write, text, cause):
    data = load_dataset(write(tmp_path, text))
    [photo], [note] = data.photos, data.notes
    assert note.startswith("1 box cannot be read") and cause in note
    assert "dog" in data.labels and not data.count("person") and not photo.exhaustive


def test_only_inrias_neg_folder_can_supply_negatives(tmp_path):
    photos = load_dataset(inria(tmp_path)).photos
    assert [(photo.path.name, photo.exhaustive) for photo in photos] == [
        ("a.png", False),
        ("b.jpg", True),
    ]


def test_splits(tmp_path):
    folder = voc(tmp_path / "voc")
    assert load_dataset(folder).split == "train"
    assert load_dataset(folder / "VOC2009", prefer=TESTING_SPLITS).split == "val"
    assert load_dataset(folder, "VAL").split == "val"
    with pytest.raises(InputError, match=r"no split named test; choose from train, val$"):
        load_dataset(folder, "test")
    lone = inria(tmp_path / "inria")
    assert clear_boxes(lone, prefer=TESTING_SPLITS) == clear_boxes(lone / "Train") == BOX
    with pytest.raises(InputError, match="no split named test"):
        load_dataset(lone, "test")
    assert clear_boxes(dlib(tmp_path / "dlib").parent, split="train") == BOX


def test_a_training_file_is_never_taken_for_the_test_split(tmp_path):
    with pytest.raises(InputError, match="no split named test"):
        load_dataset(dlib(tmp_path), "test")


def test_images_may_be_elsewhere(tmp_path):
    folder = voc(tmp_path)
    (folder / "VOC2009/JPEGImages").rename(tmp_path / "moved")
    folder /= "VOC2009"
    with pytest.raises(InputError, match=r"missing from .*--images.*a\.xml"):
        load_dataset(folder)
    assert clear_boxes(folder, images=tmp_path / "moved") == BOX


def test_a_missing_class_lists_those_present(tmp_path):
    with pytest.raises(InputError, match="its classes are dog, person"):
        load_dataset(voc(tmp_path)).require("cat")


def test_boxes_drawn_on_another_size_are_refused(tmp_path):
    [photo] = load_dataset(voc(tmp_path, VOC.replace("240", "480"))).photos
    with pytest.raises(InputError, match=r"240x176 as shown.*480x176"):
        photo.read()


@pytest.mark.parametrize(
    ("path", "split", "label", "photos", "boxes"),
    [
        ("INRIAPerson", "train", "person", 1012, 1235),
        ("VOC2007", "train", "car", 843, 624),
        ("VOC2007", "val", "horse", 918, 180),
        ("faces/training.xml", None, "face", 4, 18),
        ("faces", "test", "face", 5, 25),
    ],
)
def test_real_data_sets_have_their_published_counts(shared, path, split, label, photos, boxes):
    data = load_dataset(shared / path, split)
    assert (len(data), data.count(label)) == (photos, boxes)
