import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from data.builders import everything, spec
from moniqua.data import images, open_data, pixels
from moniqua.errors import MoniquaError

SPEC = spec((3, 8, 8), (2,), classes=["cat", "dog"], normalize="none")


def picture(path, image=None, **options):
    path.parent.mkdir(exist_ok=True)
    (image or Image.new("RGB", (9, 7), "red")).save(path, **options)
    return path


def test_sizes_and_modes_give_the_same_pixels(tmp_path):
    grey = Image.new("L", (40, 30), 128)
    for at, (mode, end) in enumerate([("L", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "JPG")]):
        picture(tmp_path / "Dog" / f"{at}.{end}", grey.resize((20 + 50 * at, 30)).convert(mode))
    picture(tmp_path / "Dog" / "deep.png", Image.fromarray(np.full((5, 5), 128 << 8, np.uint16)))
    (tmp_path / "Dog" / "._0.png").write_bytes(b"resource fork")
    dataset = open_data(tmp_path, SPEC)
    x, y = everything(dataset)
    assert x.shape == (5, 3, 8, 8) and np.abs(x - 128).max() <= 1
    assert y.tolist() == [1] * 5 and not dataset.warnings


def test_exif_rotation_is_applied(tmp_path):
    upright = Image.linear_gradient("L").resize((64, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(tmp_path / "cat" / "a.jpg", upright)
    picture(tmp_path / "cat" / "b.jpg", upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    x, _ = everything(open_data(tmp_path, SPEC))
    assert np.abs(x[0] - x[1]).max() <= 3 < np.ptp(x[0])


def test_broken_images_are_skipped_and_counted_until_whole(tmp_path):
    picture(tmp_path / "cat" / "good.png", Image.new("RGB", (300, 300)))  # large enough for threads
    half = picture(tmp_path / "dog" / "half.jpg", Image.linear_gradient("L"))
    whole = half.read_bytes()
    half.write_bytes(whole[: len(whole) // 2])
    (tmp_path / "dog" / "empty.png").touch()
    dataset = open_data(tmp_path, SPEC)
    batch = next(dataset.batches(6, np.random.default_rng(0)))
    assert batch.targets.tolist() == [0] * 6 and len(batch.inputs["x"]) == 6
    assert len(dataset.warnings) == 1 and "Skipped 2 image" in dataset.warnings[0]
    half.write_bytes(whole)
    assert everything(dataset)[1].tolist() == [0, 1]
    assert len(dataset.warnings) == 1 and "Skipped 1 image" in dataset.warnings[0]


def test_a_folder_with_no_readable_image_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 10)
    picture(tmp_path / "cat" / "huge.png")
    with pytest.raises(MoniquaError, match=r"No sample can be read.*over 10 pixels"):
        next(open_data(tmp_path, SPEC).batches(2, np.random.default_rng(0)))


def test_only_as_many_pictures_as_fit_stay_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MEMORY_BYTES", 2 * (3 * 8 * 8 + images._CACHE_OVERHEAD))
    files = [picture(tmp_path / "cat" / f"{at}.png") for at in range(5)]
    dataset = open_data(tmp_path, SPEC)
    assert len(everything(dataset)[1]) == 5
    for file in files:
        file.unlink()
    assert len(everything(dataset)[1]) == 2


def test_what_a_job_must_state_is_asked_for(tmp_path):
    picture(tmp_path / "emu" / "a.png")
    for wanted, message in [
        (SPEC, "folder 'emu': the label 'emu' is not one of"),
        (spec((3, 8, 8), (2,)), r"data\.normalize"),
        (spec((3, None, None), (2,), normalize="unit"), r"data\.image_size"),
    ]:
        with pytest.raises(MoniquaError, match=message):
            open_data(tmp_path, wanted)
    sized = spec((None, None, 3), (2,), classes=["emu", "cat"], normalize="unit", image_size=[4, 6])
    assert everything(open_data(tmp_path, sized))[0].tolist() == [[[[1, 0, 0]] * 6] * 4]


def deep_colour_png(path, values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(
    ("name", "dtype", "low", "high"),
    [
        ("float.tif", np.float32, 0, 1),
        ("celsius.tif", np.float32, -12.5, 40),
        ("counts.tif", np.int32, 100_000, 3_000_000),
        ("thermal.png", np.uint16, 29_000, 29_630),
        ("ten-bit.png", np.uint16, 0, 1023),
        ("colour.png", np.uint16, 0, 1023),
    ],
)
def test_a_deep_image_keeps_all_its_levels(tmp_path, name, dtype, low, high):
    values = np.linspace(low, high, 64).reshape(8, 8).astype(dtype)
    file = picture(tmp_path / "cat" / name, Image.fromarray(values))
    if name == "colour.png":
        deep_colour_png(file, np.dstack([values] * 3))
    levels = images.usual_levels([tmp_path])
    wanted = spec((3, 8, 8), (2,), classes=["cat", "dog"], normalize="unit", pixel_range=levels)
    assert np.allclose(everything(open_data(tmp_path, wanted))[0], (values - low) / (high - low), atol=1e-5)


def test_a_float_image_is_not_read_as_black_by_a_job_of_ordinary_photos(tmp_path):
    picture(tmp_path / "cat" / "a.tif", Image.fromarray(np.full((8, 8), 0.5, np.float32)))
    with pytest.raises(MoniquaError, match=r"data\.pixel_range"):
        everything(open_data(tmp_path, SPEC))
