"""Images as they are shown: uint8 [height, width, 3], RGB."""

import contextlib
import io
import os
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dpmjax._kernels.arrays import Array
from dpmjax.errors import InputError
from dpmjax.features.plan import MAX_PIXELS, check_size
from dpmjax.io.files import PathLike, as_path, naming

ImageLike = Array | Image.Image | PathLike

# Pillow opens many more, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".ppm", ".pgm", ".pnm", ".avif", ".heic", ".heif", ".hif", ".mpo",
})  # fmt: skip
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_FEWEST_GREYS = 64
_BAND_PIXELS = 2**20  # Converting a band at a time spares copies of a whole photo.
_NO_BOMB_WARNING = "ignore", None, Image.DecompressionBombWarning, None, 0


class Orientation(NamedTuple):
    """What an EXIF tag asks for: first the axes swap, then each may be reversed."""

    swapped: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @property
    def turned(self) -> bool:
        """Whether the image as shown differs from the stored one."""
        return any(self)


_ORIENTATIONS = {
    2: (Orientation(flip_x=True), Image.Transpose.FLIP_LEFT_RIGHT),
    3: (Orientation(flip_x=True, flip_y=True), Image.Transpose.ROTATE_180),
    4: (Orientation(flip_y=True), Image.Transpose.FLIP_TOP_BOTTOM),
    5: (Orientation(swapped=True), Image.Transpose.TRANSPOSE),
    6: (Orientation(swapped=True, flip_x=True), Image.Transpose.ROTATE_270),
    7: (Orientation(swapped=True, flip_x=True, flip_y=True), Image.Transpose.TRANSVERSE),
    8: (Orientation(swapped=True, flip_y=True), Image.Transpose.ROTATE_90),
}


class Header(NamedTuple):
    """An image's height and width as it is shown, and how its stored pixels are turned for that."""

    shape: tuple[int, int]
    orientation: Orientation


def read_image(path: PathLike) -> np.ndarray:
    """Reads an image file, turned as its EXIF tag says, with transparency over white."""
    with _opened(as_path(path, "the path of an image")) as image:
        try:
            return _pixels(image)
        except OSError:
            image.close()
            if image.format != "JPEG" or (whole := _with_end_marker(Path(path))) is None:
                raise
            return whole


def read_header(path: PathLike) -> Header:
    """Reads what `Header` holds, without decoding the pixels."""
    with _opened(path) as image:
        # Pillow decodes a whole PNG to see whether a tag comes after the pixels.
        bare = image.format == "PNG" and not re.search(
            rb"eXIf|Raw profile type exif|XML:com.adobe.xmp", Path(path).read_bytes()
        )
        orientation = Orientation() if bare else _orientation(image)[0]
        # Pillow turns a TIFF itself, and reports the size that results.
        swapped = orientation.swapped and image.format != "TIFF"
        return Header(image.size if swapped else (image.height, image.width), orientation)


def sample_image(name: str) -> np.ndarray:
    """Reads a bundled photo: "astronaut" or "camera"."""
    return read_image(Path(__file__).parents[1] / "samples" / f"{name}.png")


def as_rgb(image: ImageLike) -> np.ndarray:
    """Returns the pixels of a path, a Pillow image or an array. Grey gets three equal colours."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        check_size((image.height, image.width))
        with naming(getattr(image, "filename", "") or "the Pillow image"):
            return _pixels(image)
    if not hasattr(image, "__array__"):
        as_path(image, "an image, as an array, a path or a Pillow image")
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8:
        raise InputError(
            f"an image must be a uint8 array from 0 to 255, not {pixels.dtype}: scale it and use "
            "astype, or get it from `dpmjax.read_image`"
        )
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not pixels.size:
        raise InputError(
            f"an image's shape must be [height, width, 3] or [height, width]: {np.shape(image)}"
        )
    check_size((pixels.shape[0], pixels.shape[1]))
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    with naming(path), open(path, "rb") as file:
        content = file if file.seekable() else io.BytesIO(file.read())
        formats = _heic_formats() if _HEIC.match(content.read(12)) else _FORMATS
        # Pillow warns below our limit. `catch_warnings` would undo other threads' filters.
        filters = cast(list, warnings.filters)
        filters.insert(0, _NO_BOMB_WARNING)
        try:
            with Image.open(content, formats=formats) as image:
                check_size((image.height, image.width))
                yield image
        except UnidentifiedImageError as error:
            raise InputError(f"not an image in a known format ({', '.join(formats)})") from error
        except Image.DecompressionBombError as error:
            raise InputError(f"the limit is {MAX_PIXELS // 10**6} megapixels") from error
        except (SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
            limit = ", or is past Pillow's limit for AVIF" * ("decode frame" in str(error))
            raise InputError(f"the image is damaged{limit} ({error})") from error
        finally:
            with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
                filters.remove(_NO_BOMB_WARNING)


def _heic_formats() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError as error:
        raise InputError("HEIC needs one more library: pip install pillow-heif") from error
    pillow_heif.register_heif_opener()
    return "AVIF", "HEIF"


def _orientation(image: Image.Image) -> tuple[Orientation, Image.Transpose | None]:
    """Reads this one tag, since cameras get the others wrong. A viewer ignores one that is bad."""
    try:
        return _ORIENTATIONS[int(image.getexif()[ExifTags.Base.Orientation])]
    except (KeyError, SyntaxError, ValueError, TypeError, OverflowError, struct.error):
        return Orientation(), None


def _with_end_marker(path: Path) -> np.ndarray | None:
    """Reads a JPEG that lacks only its end marker: then what is put before one changes nothing."""
    content = path.read_bytes().removesuffix(b"\xff")
    first, second = (
        _pixels(Image.open(io.BytesIO(content + filler + b"\xff\xd9"), formats=["JPEG"]))
        for filler in (b"", bytes(range(100, 200)))
    )
    return first if np.array_equal(first, second) else None


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range: save it with 8 or 16 bits")
    image.load()  # This turns a TIFF, and drops its tag.
    orientation, turn = _orientation(image)
    if image.mode.startswith("I"):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    height, width = image.size if orientation.swapped else image.size[::-1]
    pixels, rows = np.empty((height, width, 3), np.uint8), _BAND_PIXELS // (width or 1)
    for top in range(0, height, rows):
        shown = pixels[top : top + rows]
        start = height - top - len(shown) if orientation.flip_y else top
        stop = start + len(shown)
        box = (start, 0, stop, width) if orientation.swapped else (0, start, width, stop)
        band = image.crop(box) if rows < height else image
        band = band if turn is None else band.transpose(turn)
        if band.has_transparency_data:
            white = Image.new("RGBA", band.size, "white")
            band = Image.alpha_composite(white, band.convert("RGBA"))
        shown[:] = np.asarray(band if band.mode == "RGB" else band.convert("RGB"))
    return pixels


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """Keeps the top bits in use, since a file does not say how many its sensor had.

    Where that leaves few greys, as in a thermal image, the range in use is stretched instead.
    """
    least, most = int(grey.min()), int(grey.max())
    shift = max(most.bit_length() - 8, 0)
    low, high = np.percentile(grey, [0.1, 99.9])
    if least == most or (least >= 0 and (not shift or high - low >= _FEWEST_GREYS << shift)):
        return (grey.clip(0) >> shift).astype(np.uint8)
    # A few dead or hot pixels must not take up the range.
    spread = high - low or np.inf
    low, high = max(least, low - spread), min(most, high + spread)
    rows = ((row - np.float32(low)) * (255 / (high - low)) for row in grey)
    return np.stack([row.clip(0, 255).round().astype(np.uint8) for row in rows])
