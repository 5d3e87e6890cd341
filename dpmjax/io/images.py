"""Images as they are shown: uint8 [height, width, 3], RGB."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dpmjax.chunks import Array
from dpmjax.errors import InputError
from dpmjax.features.plan import MAX_PIXELS, check_size
from dpmjax.io.files import PathLike, naming, write_file

# Pillow opens many more, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".ppm", ".pgm", ".pnm",
})  # fmt: skip


def read_image(path: PathLike) -> np.ndarray:
    """Reads an image file, turned as its EXIF tag says, with transparency over white."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return _pixels(image)


def image_shape(path: PathLike) -> tuple[int, int]:
    """Returns the height and width of an image as it is shown. Most formats need no decoding."""
    with _opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # Pillow turns a TIFF itself, and reports the size that results.
        turned = image.format != "TIFF" and orientation in range(5, 9)
        return image.size if turned else (image.height, image.width)


def sample_image(name: str) -> np.ndarray:
    """Reads a bundled photo: "astronaut" or "camera"."""
    return read_image(Path(__file__).parents[1] / "samples" / f"{name}.png")


def write_image(path: PathLike, image: Image.Image) -> None:
    """Writes an image in the format that the file's ending names."""
    kind = Image.registered_extensions().get(Path(path).suffix.lower())
    if kind not in _FORMATS:
        raise InputError(f"{path}: the name must end in an image format, such as .png or .jpg")
    content = io.BytesIO()
    image.save(content, kind, **({"quality": 92} if kind == "JPEG" else {}))
    write_file(path, content.getvalue())


def images_in(folder: Path) -> list[Path]:
    """Lists the image files in a folder and its subfolders, leaving out hidden ones."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.is_dir()
        and not any(name.startswith(".") for name in path.relative_to(folder).parts)
    )


def as_rgb(image: Array) -> np.ndarray:
    """Checks an array that should be an image. A grey one gets three equal colours."""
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
    with naming(path):
        try:
            with Image.open(path, formats=_FORMATS) as image:
                check_size((image.height, image.width))
                yield image
        except UnidentifiedImageError as error:
            raise InputError(f"not an image in a known format ({', '.join(_FORMATS)})") from error
        except Image.DecompressionBombError as error:
            raise InputError(f"the limit is {MAX_PIXELS // 10**6} megapixels") from error
        except (SyntaxError, EOFError) as error:
            raise InputError(f"the image is damaged ({error})") from error


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
