"""No file is lost, and no finished work."""

import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

import dpmjax
from dpmjax import Dataset, InputError, Photo
from dpmjax.cli import cache, detect
from dpmjax.detection.detector import Detector
from dpmjax.detection.export import coco_ids, photo_ids
from tests.synthetic import voc_xml
from tests.test_formats import labelme, written

FACE = voc_xml([("face", (75, 65, 175, 165), False)], (256, 256))
WRITERS = {
    "detect photos --model=face --output=": ".json",
    "evaluate --data=photos --model=face --output=": ".json",
    "evaluate --data=photos --model=face --coco_results=": ".json",
    "show face --output=": ".png",
    "demo --output=": ".jpg",
    "convert face --output=": ".safetensors",
    "calibrate --data=photos --model=face --output=": ".safetensors",
}


@pytest.fixture
def labelled(photo):
    photo.with_suffix(".xml").write_text(FACE)


@pytest.fixture
def many(photo):
    """Twelve photos of a face, all different."""
    for number in range(11):
        photo.with_stem(f"b{number:02}").write_bytes(photo.read_bytes() + bytes([number]))


@pytest.mark.parametrize("command", WRITERS)
def test_only_our_own_earlier_output_of_that_kind_is_replaced(cli, labelled, tmp_path, command):
    path = tmp_path / f"x{WRITERS[command]}"
    for content in (labelme(), '{"ap": 1}', '[{"image": "a.png"}]', (tmp_path / "photos/a.png")):
        content = content.encode() if isinstance(content, str) else content.read_bytes()
        path.write_bytes(content)
        for name in (path.name, f"missing/../{path.name}"):
            status, _, err = cli(*f"{command}{name}".split())
            assert (status, err.count("\n")) == (1, 1) and "left alone" in err
        assert path.read_bytes() == content
    path.unlink()
    assert cli(*f"{command}{path.name}".split())[0] == 0
    path.chmod(0o640)
    before = path.stat()
    assert cli(*f"{command}{path.name}".split())[0] == 0
    assert path.stat().st_mode == before.st_mode and path.stat().st_ino != before.st_ino
    for other in WRITERS:
        if other != command and ".json" == WRITERS[other] == WRITERS[command]:
            assert "left alone" in cli(*f"{other}{path.name}".split())[2]


@pytest.mark.parametrize("ending", ["pdf", "svg", "jpg"])
def test_every_kind_of_figure_is_known_again(cli, ending):
    assert [cli("show", "face", f"--output=x.{ending}")[0] for _ in range(2)] == [0, 0]


def test_the_api_saves_no_model_over_another_kind_of_file(photo):
    content = photo.read_bytes()
    with pytest.raises(InputError, match="left alone"):
        dpmjax.save_model("face", photo)
    assert photo.read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("detect photos --output=x.csv", "must end in .json"),
        ("convert face --output=x.json", "must end in .safetensors"),
        ("detect photos --output=x.json --draw=x.json/in", "collides"),
        ("detect photos --draw=-", "standard output"),
        (f"detect photos --output={'x' * 300}.json", "too long"),
        ("evaluate --data=photos --model=face --output=x.json --coco_results=./X.json", "collides"),
        ("evaluate --data=photos --model=face --output=- --coco_results=-", "only one"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(cli, labelled, monkeypatch, arguments, cause):
    monkeypatch.delattr(Detector, "many")
    status, out, err = cli(*arguments.split())
    assert (status, out) == (1, "") and cause in err and os.listdir() == ["photos"]


def test_a_dash_is_standard_output_which_then_holds_nothing_else(cli, labelled):
    assert len(json.loads(cli("detect", "photos", "--model=face", "--output=-")[1])) == 1
    _, out, err = cli("evaluate", "--data=photos", "--model=face", "--output=-")
    assert json.loads(out)["ap"] == 1 and "all-point" in err and os.listdir() == ["photos"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("output", ["-", "new.json", "old.json"])
def test_a_stopped_run_keeps_its_results_and_goes_on(
    cli, many, tmp_path, monkeypatch, stop, output
):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    command, rows = ("detect", "photos", "--model=face"), detect.json_rows
    assert cli(*command, "--output=old.json")[0] == 0
    whole, search, searched = (tmp_path / "old.json").read_text(), Detector.many, []
    with monkeypatch.context() as patch:
        patch.setattr(
            "dpmjax.cli.detect.json_rows",
            lambda name, found: signal.raise_signal(stop) if "b04" in name else rows(name, found),
        )
        status, out, err = cli(*command, f"--output={output}")
    assert status == 128 + stop and "5 of 12 photos are done; the same command goes on" in err
    kept = json.loads(out or (tmp_path / output).read_text())
    assert kept == json.loads(whole)[: 12 if output == "old.json" else 5]

    monkeypatch.setattr(Detector, "many", lambda self, x: searched.extend(x) or search(self, x))
    status, out, _ = cli(*command, f"--output={output}")
    assert (status, out or (tmp_path / output).read_text()) == (0, whole) and len(searched) <= 7
    searched.clear()
    assert cli(*command)[0] == 0 and len(searched) == 12


@pytest.mark.parametrize("change", ["nothing", "kernels", "device", "method", "p_e", "weights"])
def test_a_journal_holds_only_what_the_same_search_would_find(monkeypatch, change):
    face, options = dpmjax.load_model("face"), {"method": "cf-bounds"}
    with pytest.raises(KeyError), cache.journal_for(Detector(face, **options), [change]) as journal:
        journal.new["photo"] = []
        raise KeyError
    options |= {"method": {"method": "cf"}, "p_e": {"error_probability": 0.5}}.get(change, {})
    if change == "weights":
        face = jax.tree.map(lambda weights: 2 * weights, face)
    if change == "device":
        monkeypatch.setattr(cache, "current_device", lambda: SimpleNamespace(device_kind="H100"))
    with (
        dpmjax.use_kernels("dense" if change == "kernels" else "cpu"),
        cache.journal_for(Detector(face, **options), [change]) as journal,
    ):
        assert bool(journal.earlier) == (change == "nothing")


def test_a_closed_pipe_or_a_full_disk_costs_no_file(labelled, tmp_path):
    command = [sys.executable, "-m", "dpmjax", "evaluate", "--data=photos", "--model=face"]
    reader, closed = os.pipe()
    os.close(reader)
    with open("/dev/full", "wb") as full:
        for name, stdout, status in [("a.json", closed, 141), ("b.json", full, 1)]:
            done = subprocess.run(
                [*command, f"--output={name}", "--threshold=-1"],
                cwd=tmp_path,
                stdout=stdout,
                stderr=subprocess.PIPE,
            )
            assert (done.returncode, done.stderr.count(b"\n")) == (status, 1)
            assert json.loads((tmp_path / name).read_text())["ap"] == 1
    os.close(closed)


def test_one_bad_photo_does_not_end_an_evaluation(cli, labelled, photo):
    photo.with_stem("b").write_bytes(photo.read_bytes()[:5000])
    photo.with_name("b.xml").write_text(FACE)
    status, out, err = cli("evaluate", "--data=photos", "--model=face")
    assert status == 0 and "face: 1 images of the split all of photos" in out
    assert "1 photo cannot be used, and is left out: photos/b.png" in err


def test_drawings_in_the_input_folder_are_not_read_again(cli, photo, tmp_path):
    for name in ("notes.txt", "a.CR2", "b.cr2"):
        photo.with_name(name).touch()
    runs = [cli("detect", "photos", "--model=face", "--draw=photos/drawn") for _ in range(2)]
    assert runs[0][1] == runs[1][1] and len(list(tmp_path.rglob("*.png"))) == 2
    assert "3 files are skipped as not photos (2 .cr2, 1 .txt)" in runs[0][2]
    assert "1 drawing that dpmjax made is skipped" in runs[1][2]


def test_a_drawing_replaces_no_photo_that_has_its_name(cli, photo, tmp_path):
    shutil.copy(photo, tmp_path / "a.detected.png")
    assert cli("detect", photo, "--model=face", "--draw=.")[0] == 0
    assert (tmp_path / "a.detected.png").read_bytes() == photo.read_bytes()
    assert (tmp_path / "a.detected2.png").exists()


def test_each_photo_gets_an_id_of_its_own(tmp_path):
    names = "day/a.jpg", "night/a.jpg", "day/b.jpg", "day/c.jpg", "day/c.png", "x/day/a.jpg"
    ids = photo_ids(Dataset(tuple(Photo(tmp_path / name) for name in names)))
    assert ids[1:5] == ["night/a", "b", "c.jpg", "c.png"] and len(set(ids)) == 6


def test_a_space_in_a_name_keeps_a_voc_line_whole(cli, photo, tmp_path):
    photo.rename(photo.with_stem("my face")).with_suffix(".xml").write_text(FACE)
    command = "evaluate", "--data=photos", "--model=face", "--voc_results=.", "--threshold=-0.3"
    assert [cli(*command)[0] for _ in range(2)] == [0, 0]
    fields = (tmp_path / "comp3_det_all_face.txt").read_text().split()
    assert len(fields) == 6 and fields[0] == "my%20face"


def test_classes_have_the_same_numbers_in_every_split(tmp_path):
    def xml(*names):
        return voc_xml([(name, (0, 0, 9, 9), False) for name in names])

    files = {"train/a.xml": xml("ant", "cat"), "val/b.xml": xml("bee", "cat")}
    written(tmp_path, files | {"train/a.jpg": None, "val/b.jpg": None})
    for split in ("train", "val"):
        assert coco_ids(dpmjax.load_dataset(tmp_path, split), ["cat", "ant", "aphid"]) == [3, 1, 4]


def test_detect_says_what_it_seeks_and_what_to_try(cli, photo):
    err = cli("detect", photo, "--model=face", "--min_size=200", "--max_size=250")[2]
    assert "200 to 250 pixels high" in err and "try --min_size=100" in err
    assert "--min_size" not in cli("detect", photo, "--model=face")[2]


def test_the_cache_drops_its_oldest_files_at_the_limit(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2500)
    for age in range(5):
        written(tmp_path, {f"dpmjax/{age}-cache": b"x" * 1000})
        os.utime(tmp_path / f"dpmjax/{age}-cache", (1e9 - age, 1e9 - age))
    assert cli("show", "face")[0] == 0
    assert sorted(os.listdir(tmp_path / "dpmjax")) == ["0-cache", "1-cache"]
