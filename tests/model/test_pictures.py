"""Images as people save them are read as a person sees them, and others are refused by name."""

import io
import struct
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps
from seeing_models import data_url, file_bytes, noise

from catlass_ep import InputError
from catlass_ep._model.images.parts import GivenImage
from catlass_ep._model.images.pictures import Picture, open_pictures

QUARTERS = Image.fromarray(np.uint8([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [250, 250, 250]]]))
UPRIGHT = QUARTERS.resize((96, 64), Image.Resampling.NEAREST)


def opened(source, folder=None):
    return Picture(GivenImage("image 1", source), folder)


def assert_seen_as(content, expected, most_error=0):
    for source in (content, Image.open(io.BytesIO(content))):
        picture = opened(source)
        seen = picture.decoded()
        assert (picture.size, seen.size, seen.mode) == (expected.size, expected.size, "RGB")
        assert np.abs(np.asarray(seen, int) - np.asarray(expected.convert("RGB"))).mean() <= most_error


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_turned_photo(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = file_bytes(UPRIGHT, kind, exif=exif.tobytes())
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert (expected.size == UPRIGHT.size) == (orientation not in (5, 6, 7, 8))
    assert_seen_as(content, expected)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("L", "JPEG"),
        ("1", "TIFF"),
        ("P", "GIF"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
    ],
)
def test_other_colours_and_formats(mode, kind):
    image = UPRIGHT.convert(mode)
    assert_seen_as(
        file_bytes(image, kind, quality=95) if kind in ("JPEG", "WEBP") else file_bytes(image, kind), image, 3
    )


def test_grey_in_16_bits_is_not_white():
    grey = UPRIGHT.convert("L")
    assert_seen_as(file_bytes(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey)


def test_what_is_transparent_lies_on_white():
    black = np.zeros((1, 3, 4), np.uint8)
    black[0, :, 3] = [0, 128, 255]
    image = Image.fromarray(black)
    expected = Image.fromarray(np.uint8([[255, 127, 0]]))
    for content in (
        file_bytes(image),
        file_bytes(image.convert("LA")),
        file_bytes(image, "WEBP", lossless=True),
    ):
        assert_seen_as(content, expected)
    indexed = Image.frombytes("P", (2, 1), b"\0\1")
    indexed.putpalette([0] * 6)
    assert_seen_as(file_bytes(indexed, transparency=0), Image.fromarray(np.uint8([[255, 0]])))


def test_a_colour_profile_counts_unless_it_is_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same primaries, with red and blue in each other's place.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_seen_as(
        file_bytes(UPRIGHT, icc_profile=swapped), Image.fromarray(np.asarray(UPRIGHT)[..., ::-1]), 1
    )
    for profile in (srgb, srgb[:200]):
        assert_seen_as(file_bytes(UPRIGHT, icc_profile=profile), UPRIGHT)


def test_each_form_gives_the_same_pixels(tmp_path):
    image = noise(20, 30)
    image.save(tmp_path / "a b.png")
    url = data_url(image)
    wrapped = url[:60] + "\r\n" + url[60:]
    for source in (image, file_bytes(image), url, wrapped, "a b.png", Path("a b.png"), tmp_path / "a b.png"):
        assert opened(source, tmp_path).decoded().tobytes() == image.tobytes()


def test_a_pillow_image_may_change_afterwards():
    image = noise(8, 8)
    picture = opened(image)
    image.putpixel((0, 0), (1, 2, 3))
    assert picture.decoded().tobytes() == noise(8, 8).tobytes() and picture.digest != opened(image).digest
    assert opened(Image.new("RGB", (2, 8))).digest != opened(Image.new("RGB", (4, 4))).digest


def png_that_claims(width, height):
    content = file_bytes(noise(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([png_that_claims(9000, 9000)], "image 1 has 9000 x 9000 pixels, but may have 1 to 80,000,000"),
        ([png_that_claims(100_000, 100_000)], "image 1 has more than 80,000,000 pixels"),
        ([png_that_claims(8000, 9000)] * 21, "1,512,000,000 pixels in all"),
        ([png_that_claims(4, 4)] * 101, "101 images, but the limit is 100"),
        ([Image.new("RGB", (0, 3))], "0 x 3 pixels"),
        ([b""], "image 1 is no image in any of the formats PNG"),
        ([b"\0\0\0\x18ftypheic" + bytes(64)], "save a HEIC photo"),
        ([b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"], "is no image"),
        ([file_bytes(UPRIGHT, "TIFF", save_all=True, append_images=[UPRIGHT])], "several pages"),
        (["data:image/png;base64,abcde"], "not valid base64"),
        (["data:image/png;base64,é"], "not valid base64"),
        (["https://example.invalid/a.png"], "no address is fetched"),
        (["absent.png"], "cannot read .*absent.png: No such file"),
        (["a\0.png"], "no file's name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_decode_nothing(sources, message, tmp_path):
    with mock.patch.object(ImageFile.ImageFile, "load") as load, pytest.raises(InputError, match=message):
        open_pictures([GivenImage("image 1", source) for source in sources], tmp_path)
    load.assert_not_called()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_file_that_was_cut_short(kind):
    with pytest.raises(InputError, match="image 1 is a damaged image"):
        opened(file_bytes(noise(200, 200), kind)[:3000]).decoded()
