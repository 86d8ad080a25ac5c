"""Reads images as a person sees them. Their sizes are checked before any pixel is decoded."""

import binascii
import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_bytes
from catlass_ep._model.images.parts import GivenImage, is_pillow_image

MOST_IMAGES = 100
MOST_PIXELS = 80_000_000
MOST_PIXELS_IN_ALL = 1_500_000_000
_MOST_FILE_BYTES = 256 << 20
# Pillow knows more formats, but hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*[a-z][a-z\d+.-]+://", re.IGNORECASE)
# What undoes each orientation of EXIF. The last four swap the width and the height.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SWAPPING = 5


class Picture:
    """An image whose size is known. A file's pixels are decoded only by ``decoded``."""

    def __init__(self, given: GivenImage, folder: Path | None) -> None:
        """Paths start from ``folder``. Without one, they are refused."""
        is_path = isinstance(given.source, os.PathLike)
        self.name = os.fspath(given.source) if is_path else given.name
        self._content: bytes | Image.Image
        if is_pillow_image(given.source):
            self._check_size(given.source)
            # A copy, since the caller may go on drawing in it.
            with self._naming_damage():
                self._content = _as_seen(given.source).copy()
            self.size = self._content.size
            hashed = repr(self.size).encode() + self._content.tobytes()
        else:
            self._content = hashed = self._bytes_of(given.source, folder)
            with self._opened(self._content) as image:
                self._check_size(image)
                if image.format == "TIFF" and getattr(image, "is_animated", False):
                    raise InputError(f"{self.name} has several pages; give each as an image of its own")
                is_swapped = _orientation(image) >= _FIRST_SWAPPING
                self.size = (image.height, image.width) if is_swapped else image.size
        self.digest = hashlib.sha256(hashed).hexdigest()

    def decoded(self) -> Image.Image:
        """Upright, in sRGB, and on white where it is transparent."""
        if not isinstance(self._content, bytes):
            return self._content
        with self._opened(self._content) as image:
            return _as_seen(image)

    def _bytes_of(self, source: str | bytes | os.PathLike[str], folder: Path | None) -> bytes:
        if isinstance(source, bytes):
            return source
        if isinstance(source, str) and (start := _DATA_URL.match(source)):
            try:
                return binascii.a2b_base64(source[start.end() :])
            except ValueError as error:
                raise InputError(f"{self.name} is not valid base64: {error}") from None
        if folder is None or (isinstance(source, str) and _ADDRESS.match(source)):
            never = "no address is fetched" + (", and no file is read" if folder is None else "")
            raise InputError(
                f"{self.name} is {source!r:.60}, but {never}; "
                "give the image itself, as data:image/png;base64,..."
            )
        self.name = os.fspath(source)[:200]
        return read_bytes(folder / os.path.expanduser(source), _MOST_FILE_BYTES)

    def _check_size(self, image: Image.Image) -> None:
        if not 0 < image.width * image.height <= MOST_PIXELS:
            raise InputError(
                f"{self.name} has {image.width} x {image.height} pixels, but may have 1 to {MOST_PIXELS:,}"
            )

    @contextlib.contextmanager
    def _opened(self, content: bytes) -> Iterator[Image.Image]:
        with self._naming_damage():
            yield Image.open(io.BytesIO(content), formats=_FORMATS)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise InputError(f"{self.name} has more than {MOST_PIXELS:,} pixels, the limit") from None
        except UnidentifiedImageError:
            raise InputError(
                f"{self.name} is no image in any of the formats {', '.join(_FORMATS)}; "
                "save a HEIC photo, an SVG or a PDF's page as JPEG or PNG"
            ) from None
        except Exception as error:  # each of Pillow's decoders raises its own kinds
            raise InputError(f"{self.name} is a damaged image: {error}") from None


def open_pictures(images: Sequence[GivenImage], folder: Path | None) -> list[Picture]:
    """The images of one request."""
    if len(images) > MOST_IMAGES:
        raise InputError(f"the request has {len(images)} images, but the limit is {MOST_IMAGES}")
    pictures = [Picture(image, folder) for image in images]
    pixels = sum(width * height for width, height in (picture.size for picture in pictures))
    if pixels > MOST_PIXELS_IN_ALL:
        raise InputError(f"the images have {pixels:,} pixels in all, but the limit is {MOST_PIXELS_IN_ALL:,}")
    return pictures


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF by itself. The method of its class for PNG would decode the whole file.
    found = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(found) if found in _TURNS else 1


def _as_seen(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    profile = image.info.get("icc_profile")
    image.load()
    if image.mode.startswith("I"):
        # Of grey in 16 bits, a plain conversion would make nearly all white.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    image = _in_srgb(image, profile)
    return image if turn is None else image.transpose(turn)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Viewers too ignore a colour profile that is damaged or does not fit the pixels."""
    if profile:
        with contextlib.suppress(OSError, ImageCms.PyCMSError):
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                converted = ImageCms.profileToProfile(
                    image, own, ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
                assert converted is not None
                return converted
    return image if image.mode == "RGB" else image.convert("RGB")
