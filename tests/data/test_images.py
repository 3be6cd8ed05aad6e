import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import timm
import torchvision
from PIL import Image, ImageOps

from fmx.core.card import Preprocessing
from fmx.core.errors import ImageError, LimitError
from fmx.data.preprocess import decode, prepare, to_tensor
from tests.helpers import encoded, sample

PLAIN = Preprocessing(channels=1, size=(28, 28))
GARMENT = Preprocessing(channels=1, size=(28, 28), garment=True)
BOOT = Image.fromarray(sample().picture(0))
UNDO_ORIENTATION = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # EXIF value -> Image.Transpose


def distance(picture, expected=BOOT, recipe=PLAIN):
    return np.abs(prepare(picture, recipe).pixels.astype(int) - np.asarray(expected)).mean()


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def raw_png(width, height, depth, colour, rows, extra=b""):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + extra + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", UNDO_ORIENTATION)
def test_exif_orientations_are_turned_upright(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 98} if kind in ("JPEG", "WEBP") else {}
    assert distance(encoded(BOOT.transpose(UNDO_ORIENTATION[orientation]), kind, exif=exif, **options)) < 2


def heic(image):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=98)
    return buffer.getvalue()


DEEP = np.asarray(BOOT).astype(np.uint16) * 257
SAVED = {
    "16-bit PNG": lambda: encoded(Image.fromarray(DEEP)),
    "16-bit big-endian TIFF": lambda: encoded(Image.frombytes("I;16B", (28, 28), DEEP.astype(">u2").tobytes()), "TIFF"),
    "float TIFF": lambda: encoded(Image.fromarray(np.asarray(BOOT) / np.float32(255)), "TIFF"),
    "CMYK": lambda: encoded(BOOT.convert("CMYK"), "JPEG", quality=98),
    "progressive": lambda: encoded(BOOT.convert("RGB"), "JPEG", progressive=True, quality=98),
    "WebP": lambda: encoded(BOOT, "WEBP", lossless=True),
    "BMP": lambda: encoded(BOOT, "BMP"),
    "palette": lambda: encoded(BOOT.convert("P")),
    "HEIC": lambda: heic(BOOT.convert("RGB")),
}


@pytest.mark.parametrize("way", SAVED)
def test_pictures_are_read_by_content(way, tmp_path):
    path = tmp_path / "Größe 衣服.JPG"
    path.write_bytes(SAVED[way]())
    assert distance(path) < 2


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_colours_under_transparent_pixels_have_no_effect(mode):
    def cutout(hidden):
        grey = np.where(np.asarray(BOOT) > 0, 90, hidden).astype(np.uint8)
        return encoded(Image.merge("LA", [Image.fromarray(grey), BOOT.point(lambda v: 255 * (v > 0))]).convert(mode))

    assert distance(cutout(0), prepare(cutout(200), PLAIN).pixels) == 0


@pytest.mark.parametrize(
    ("depth", "colour", "row", "extra"),
    [
        (8, 3, b"\0", png_chunk(b"PLTE", b"\x10\x20\x30") + png_chunk(b"tRNS", b"\0")),
        (2, 0, b"\x40", png_chunk(b"tRNS", b"\0\x01")),
        (4, 0, b"\x30", png_chunk(b"tRNS", b"\0\x03")),
        (16, 0, b"\x30\x01", png_chunk(b"tRNS", b"\x30\x01")),
        (16, 2, b"\x30\x01" * 3, png_chunk(b"tRNS", b"\x30\x01" * 3)),
    ],
)
def test_a_transparent_colour_becomes_the_background(depth, colour, row, extra):
    assert prepare(raw_png(1, 1, depth, colour, b"\0" + row, extra), PLAIN).pixels.min() == 255


@pytest.mark.parametrize(("background", "corner"), [(255, (40, 30)), (225, (500, 250))])
def test_a_garment_on_a_light_background_is_framed_like_the_data_set(background, corner):
    distances = []
    for original in map(Image.fromarray, sample().pictures.read(0, 15)):
        photo = Image.new("L", (900, 600), background)
        garment = ImageOps.invert(original).resize((280, 280), Image.Resampling.NEAREST)
        photo.paste(garment.point(lambda v: v * background // 255), corner)
        saved = encoded(photo.convert("RGB"), "JPEG", quality=90)
        assert prepare(saved, GARMENT).reframed and not prepare(saved, PLAIN).reframed
        distances.append(distance(saved, original, GARMENT))
    assert np.median(distances) < 10  # of 255; trimming a faint edge moves a few by a pixel


def test_data_set_images_pass_through_untouched():
    data = sample()
    assert all(np.array_equal(prepare(data.picture(n), GARMENT).pixels, data.picture(n)) for n in range(len(data)))


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
@pytest.mark.parametrize("recipe", [GARMENT, Preprocessing(channels=3, size=(224, 224), resize="short-side")])
def test_blank_and_thin_pictures_still_fit(size, recipe):
    assert prepare(Image.new("L", size, 255), recipe).pixels.shape[:2] == recipe.size


def test_a_huge_jpeg_is_decoded_small_with_the_same_result():
    photo = BOOT.resize((6000, 4000), Image.Resampling.BILINEAR)
    saved = encoded(photo, "JPEG", quality=90)
    assert decode(saved, PLAIN).size == (750, 500)
    assert distance(saved, prepare(photo, PLAIN).pixels) < 1


def test_fine_stripes_are_antialiased():
    stripes = np.tile(np.array([0, 255], np.uint8), (1000, 500))
    assert np.ptp(prepare(stripes, PLAIN).pixels) <= 6


@pytest.mark.parametrize("size", [(301, 257), (256, 333), (120, 97), (640, 481)])
def test_the_tensor_equals_timms_and_torchvisions(size):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    colour = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
    pipelines = {
        (0.95, "bicubic"): timm.data.create_transform(224, crop_pct=0.95, interpolation="bicubic"),
        (224 / 232, "bilinear"): torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
    }
    for (crop, resample), transform in pipelines.items():
        recipe = Preprocessing(channels=3, size=(224, 224), resize="short-side", crop=crop, filter=resample, **colour)
        np.testing.assert_allclose(to_tensor([prepare(photo, recipe).pixels], recipe)[0], transform(photo), atol=1e-6)


@pytest.mark.parametrize(
    "content", [b"", b"plain text", encoded(BOOT)[:200], encoded(BOOT, "JPEG")[:-150], np.zeros((4, 4))]
)
def test_bad_pictures_raise_a_clear_error(content):
    with pytest.raises(ImageError):
        prepare(content, PLAIN)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_001, 100_000])
def test_too_many_pixels_are_refused_before_decoding(side, monkeypatch):
    with pytest.raises(LimitError, match="MAX_IMAGE_PIXELS"):
        prepare(raw_png(side, side, 8, 0, b""), PLAIN)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 256_000_000)  # as the command line sets it
    with pytest.raises(LimitError, match="256 megapixels"):
        prepare(raw_png(side, side, 8, 0, b""), PLAIN)


def test_a_very_long_side_is_refused():
    with pytest.raises(LimitError, match="side"):
        prepare(raw_png(1, 16_000_000, 8, 0, b""), PLAIN)


def test_a_white_cutout_keeps_its_outline():
    outline = BOOT.point(lambda v: 255 * (v > 0))
    assert distance(encoded(Image.merge("LA", [Image.new("L", (28, 28), 255), outline])), outline, GARMENT) < 2


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_is_ignored(kind):
    assert distance(encoded(BOOT, kind, exif=b"Exif\0\0not a tiff header", lossless=True)) == 0


def test_a_dark_16_bit_pgm_is_scaled():
    assert prepare(b"P5 1 1 65535 \x00\xc8", PLAIN).pixels.max() == 1


@pytest.mark.parametrize("margin", [(0, 0), (30, 30), (90, 0)])
@pytest.mark.parametrize(
    ("background", "ink", "frame"),
    [
        ("black", "white", 0),
        ("blue", "white", 0),
        ("grey", "black", 0),
        ("#00a000", "#ff2828", 0),
        ("white", "black", 6),
    ],
)
def test_a_garment_on_any_plain_background(background, ink, frame, margin):
    distances = []
    for original in map(Image.fromarray, sample().pictures.read(0, 9)):
        photo = ImageOps.colorize(original.resize((168, 168), Image.Resampling.NEAREST), background, ink)
        photo = ImageOps.expand(ImageOps.expand(photo, margin, background), frame if all(margin) else 0, "black")
        distances.append(distance(photo, original, GARMENT))
    assert np.median(distances) < 10


def test_heic_without_its_extra_gives_the_cure(monkeypatch):
    content = heic(BOOT.convert("RGB"))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pip install .*\[heic\]"):
        prepare(content, PLAIN)
