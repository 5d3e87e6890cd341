"""Pictures that dpmjax made. Each carries a mark, so that it is never taken for a user's photo."""

import io
import re
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin

from dpmjax.errors import InputError

MARK = "drawn by dpmjax"
DRAWING_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".gif")
_NAME = re.compile(r".*\.detected\d*\.(jpg|png)", re.DOTALL)
_LARGEST = 2**28


def encode_drawing(picture: Image.Image, suffix: str) -> bytes:
    """Returns a marked picture in the format that one of `DRAWING_SUFFIXES` names."""
    if suffix.lower() not in DRAWING_SUFFIXES:
        raise InputError(f"a picture's name must end in {', '.join(DRAWING_SUFFIXES)}")
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Software", MARK)
    exif[ExifTags.Base.Software] = MARK
    options: dict[str, dict] = {
        "PNG": {"pnginfo": text},
        "JPEG": {"exif": exif, "quality": 92},
        "GIF": {"comment": MARK},
    }
    kind, content = Image.registered_extensions()[suffix.lower()], io.BytesIO()
    picture.save(content, kind, **options.get(kind, {"exif": exif}))
    return content.getvalue()


def has_mark(path: Path) -> bool:
    """Tells whether a file is a picture that dpmjax made."""
    try:
        with path.open("rb") as file:
            return MARK.encode() in file.read(4096) or MARK.encode() in file.read(_LARGEST)
    except OSError:
        return False


def is_drawn_copy(path: Path) -> bool:
    """Tells whether a file is a photo with detections on it, as `--draw` names and marks those."""
    return bool(_NAME.fullmatch(path.name)) and has_mark(path)
