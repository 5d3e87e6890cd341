import sys
import tracemalloc
import warnings

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

import dpmjax
from dpmjax import InputError, read_image
from dpmjax.io.files import files_in, write_file
from dpmjax.io.images import as_rgb, read_header
from tests.synthetic import noise

RGB = noise(12, 16)
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.PNG", Image.fromarray(RGB), RGB),
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("deep.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("palette.gif", Image.fromarray(GREY).convert("P"), GREY[..., None]),
        ("inks.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("opaque é #%.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.fromarray(np.dstack([RGB, 0 * GREY])), 255),
    ],
)
def test_images_are_read_as_shown(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert (pixels.shape, pixels.dtype) == (RGB.shape, np.uint8)
    assert (pixels == expected).all()


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "turned.png"), np.rot90(RGB, -1))


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tif", "bmp", "avif"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6, 0.95])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF|Truncated File")
def test_a_cut_file_is_refused_by_name(tmp_path, kind, share):
    path = tmp_path / f"cut.{kind}"
    Image.fromarray(noise(64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut.{kind}: "):
        read_image(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [11_000, 14_000])
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(InputError, match="120 megapixels"):
        read_image(tmp_path / "huge.pgm")


@pytest.mark.filterwarnings("error")
def test_a_photo_at_the_limit_is_read_with_no_warning_or_second_copy(tmp_path):
    Image.new("L", (12_000, 10_000), 128).save(path := tmp_path / "a.jpg")
    settings = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    tracemalloc.start()
    try:
        pixels, (_, peak) = read_image(path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert pixels.shape == (*read_header(path).shape, 3) == (10_000, 12_000, 3)
    assert pixels.min() == pixels.max() == 128 and peak < 1.1 * pixels.nbytes
    assert settings == (Image.MAX_IMAGE_PIXELS, warnings.filters)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_join_into_the_whole_photo(tmp_path, orientation, monkeypatch):
    image = Image.fromarray(RGB).quantize(16)
    image.save(path := tmp_path / "a.png", exif=tagged(orientation), transparency=3)
    whole = read_image(path)
    monkeypatch.setattr("dpmjax.io.images._BAND_PIXELS", 85)
    np.testing.assert_array_equal(read_image(path), whole)


def test_a_folder_is_listed_with_its_links_but_no_circles_or_hidden_files(tmp_path):
    for name in ["in/b.JPG", "in/sub/c.webp", "in/._a.png", "in/.thumbs/d.png", "out/e.png"]:
        write_file(tmp_path / name, b"")
    for link, target in [("in/far", "../out"), ("in/sub/up", ".."), ("out/back", "../in")]:
        (tmp_path / link).symlink_to(target)
    listed = [path.relative_to(tmp_path).as_posix() for path in files_in(tmp_path / "in")]
    assert listed == ["in/b.JPG", "in/far/e.png", "in/sub/c.webp"]


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("ending", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_path_and_a_pillow_image_are_turned_as_pillow_would(tmp_path, ending, orientation):
    path = tmp_path / f"a.{ending}"
    Image.fromarray(RGB).save(path, exif=tagged(orientation), lossless=True)
    with Image.open(path) as first, Image.open(path) as second:
        expected = np.asarray(ImageOps.exif_transpose(first))
        for source in (path, str(path), second, second):
            np.testing.assert_array_equal(as_rgb(source), expected)
    assert read_header(path).shape == expected.shape[:2]


def test_a_palette_image_gives_its_colours_and_not_their_numbers():
    image = Image.fromarray(RGB).quantize(16)
    np.testing.assert_array_equal(as_rgb(image), image.convert("RGB"))


@pytest.mark.parametrize("ending", ["avif", "heic"])
def test_a_phones_photo_is_turned_once(tmp_path, ending, monkeypatch):
    pillow_heif.register_heif_opener()
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:32, :32] = 255
    Image.fromarray(stored).save(path := tmp_path / f"a.{ending}", exif=tagged(6).tobytes())
    assert abs(read_image(path) - np.rot90(stored, -1).astype(int)).mean() < 5
    assert read_header(path).shape == (96, 64)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    if ending == "heic":
        with pytest.raises(InputError, match=r"a\.heic: .*pip install pillow-heif"):
            read_image(path)


@pytest.mark.parametrize(
    ("gain", "offset", "kind"),
    [(1, 0, "u2"), (4, 0, "u2"), (16, 0, "u2"), (2, 7400, "u2"), (1, 0, "i4"), (9, -1000, "i4")],
)
def test_deep_grey_keeps_its_picture_whatever_range_it_uses(tmp_path, gain, offset, kind):
    grey = dpmjax.sample_image("camera")[..., 0]
    Image.fromarray((grey.astype(int) * gain + offset).astype(kind)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[..., 0], grey)


def test_a_hot_pixel_does_not_flatten_a_thermal_image():
    thermal = dpmjax.sample_image("camera")[..., 0].astype(np.uint16) + 7400
    thermal[0, 0] = 65535
    assert len(np.unique(as_rgb(Image.fromarray(thermal)))) > 100


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(tmp_path, progressive):
    Image.fromarray(noise(64, 64)).save(path := tmp_path / "a.jpg", progressive=progressive)
    whole, content = read_image(path), path.read_bytes()
    path.write_bytes(content[:-2])
    np.testing.assert_array_equal(read_image(path), whole)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    write_file(tmp_path / "kept", b"old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(InputError, match="kept: No space"):
        write_file(tmp_path / "kept", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
