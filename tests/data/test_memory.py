"""The memory that docs/serving.md promises for decoding one picture."""

import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image

BYTES_PER_PIXEL, SIDE = 12, 2000

# Prints the least limit that admits the picture, and how much its decoding raised the peak.
SCRIPT = """
import sys, pillow_heif, fmx
from PIL import Image
from fmx.core.errors import LimitError
from fmx.data.preprocess import prepare
from fmx.profiler.cold_start import peak_megabytes
Image.init()
before = peak_megabytes()
for weight in (1, 2, 3):
    try:
        prepare(sys.argv[1], fmx.Preprocessing(channels=1, size=(28, 28), garment=True), weight * int(sys.argv[2]))
    except LimitError:
        continue
    print(weight * int(sys.argv[2]), (peak_megabytes() - before) * 1e6)
    break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", "RGBA", {}),
        ("a.png", "I;16", {"transparency": 3}),
        ("a.tif", "F", {"compression": "tiff_deflate"}),
        ("a.jpg", "CMYK", {"progressive": True}),
        ("a.jp2", "RGBA", {}),
        ("a.jp2", "RGBA", {"num_resolutions": 1}),
        ("a.webp", "RGBA", {"method": 0}),
        ("a.avif", "RGBA", {"speed": 10}),
        ("a.heic", "RGB", {"enc_params": {"preset": "ultrafast"}}),
    ],
)
def test_decoding_stays_within_its_bound(name, mode, options):
    image = Image.linear_gradient("L").resize((SIDE, SIDE)).convert(mode)
    if mode == "RGBA":
        image.putalpha(image.getchannel("R"))
    (pillow_heif.from_pillow(image) if name.endswith("heic") else image).save(name, **options)
    done = subprocess.run([sys.executable, "-c", SCRIPT, name, str(SIDE**2)], check=True, capture_output=True)
    limit, used = map(float, done.stdout.split())
    assert 0 < used <= BYTES_PER_PIXEL * limit
