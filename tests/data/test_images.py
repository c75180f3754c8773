import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, JpegImagePlugin

from anyrank.data.images.decoding import decode_image, image_size, list_images
from anyrank.general_util.errors import UserError
from tests.data.images.archives import write_files


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def saved(path, image, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def difference(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int))


def test_an_image_of_the_right_size_keeps_its_pixels(tmp_path):
    pixels = noise(8, 12)
    path = saved(tmp_path / "a.png", pixels)
    decoded = decode_image(path, (8, 12), 3)
    np.testing.assert_array_equal(decoded, pixels, strict=True)
    assert decoded.flags.writeable and decoded.flags.c_contiguous
    np.testing.assert_array_equal(decode_image(path, 8, 3), pixels[:, 2:10])
    grey = decode_image(path, (8, 12), 1)
    assert difference(grey[..., 0], np.rint(pixels @ [0.299, 0.587, 0.114])).max() <= 1


@pytest.mark.parametrize("shape", [(50, 83), (83, 50), (7, 9), (1, 40), (16, 21), (40, 40)])
def test_resizing_matches_torchvisions_resize_and_centre_crop(tmp_path, shape):
    from torchvision.transforms import functional

    image = Image.fromarray(noise(*shape))
    expected = functional.center_crop(functional.resize(image, 16), 16)
    assert difference(decode_image(saved(tmp_path / "a.png", image), 16, 3), expected).max() <= 2


def test_an_oblong_size_is_covered_without_stretching(tmp_path):
    pixels = np.zeros((40, 40, 3), np.uint8)
    pixels[8:32] = 200
    decoded = decode_image(saved(tmp_path / "a.png", pixels), (10, 20), 3)
    np.testing.assert_array_equal(decoded, np.full((10, 20, 3), 200))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = saved(tmp_path / f"a.{suffix}", noise(6, 10), exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    size = (10, 6) if orientation > 4 else (6, 10)
    np.testing.assert_array_equal(decode_image(path, size, 3), expected)


def test_damaged_exif_does_not_spoil_the_picture(tmp_path):
    path = saved(tmp_path / "a.png", noise(4, 4), exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(decode_image(path, 4, 3), noise(4, 4))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "options", "expected"),
    [
        ("1", 1, "png", {}, (255, 255, 255)),
        ("L", 90, "png", {}, (90, 90, 90)),
        ("P", (10, 20, 30), "gif", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "png", {"transparency": 0}, (255, 255, 255)),
        ("LA", (0, 0), "png", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "jpg", {}, (0, 255, 255)),
        ("I;16", 100 * 257, "png", {}, (100, 100, 100)),
        ("I;16", 200, "png", {}, (1, 1, 1)),
        ("I;16", 200, "png", {"transparency": 200}, (255, 255, 255)),
        ("I;16", 100 * 257, "pgm", {}, (100, 100, 100)),
        ("I;16B", 100 * 257, "tif", {}, (100, 100, 100)),
        ("F", 0.2, "tif", {}, (51, 51, 51)),
    ],
)
def test_each_colour_mode_gives_the_colour_a_viewer_shows(
    tmp_path, mode, colour, suffix, options, expected
):
    path = saved(tmp_path / f"a.{suffix}", Image.new(mode, (9, 7), colour), **options)
    assert difference(decode_image(path, 4, 3), expected).max() <= 1
    assert decode_image(path, 4, 1).shape == (4, 4, 1)


def test_a_big_photo_is_shrunk_while_it_is_decoded(tmp_path, monkeypatch):
    photo = Image.fromarray(noise(6, 8)).resize((1600, 1200), Image.Resampling.BICUBIC)
    path = saved(tmp_path / "a.jpg", photo, quality=95)
    sizes, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda self: sizes.add(self.size) or load(self)
    )
    expected = ImageOps.fit(photo, (30, 30), Image.Resampling.BILINEAR)
    assert difference(decode_image(path, 30, 3), expected).mean() < 2
    assert sizes == {(200, 150)}


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "gif", "webp"])
def test_a_broken_image_is_named(tmp_path, suffix):
    path = saved(tmp_path / f"a.{suffix}", noise(64, 64))
    whole = path.read_bytes()
    for content in (whole[: len(whole) // 2], whole[:20], b"", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=path.name):
            decode_image(path, 8, 3)
    with pytest.raises(UserError, match="absent"):
        image_size(tmp_path / "absent.png")


@pytest.mark.parametrize("side", [14_000, 100_000])
def test_the_pixel_limit_is_checked_from_the_header(tmp_path, side):
    path = saved(tmp_path / "huge.png", noise(1, 1))
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"huge\.png .* exceeds limit"):
        decode_image(path, 8, 3)


def test_the_size_comes_from_the_header_alone(tmp_path):
    path = saved(tmp_path / "a.png", noise(30, 50))
    path.write_bytes(path.read_bytes()[:200])
    assert image_size(path) == (50, 30)


def test_listing_takes_images_in_code_point_order_and_skips_the_rest(tmp_path):
    images = ["B.JPG", "a.png", "z.webp", "é.jpeg", "猫.png", "deep/er/c.Tiff", "x.png/d.bmp"]
    strays = [".a.png", "._a.png", ".git/a.png", "__MACOSX/a.png", "Thumbs.db", "notes.txt"]
    write_files(tmp_path, dict.fromkeys([*strays, *reversed(images)], b""))
    assert list_images(tmp_path) == [tmp_path / name for name in images]


def test_links_are_followed_but_never_in_a_circle(tmp_path):
    write_files(tmp_path, dict.fromkeys(["set/cat/a.png", "set/dog/b.png", "more/c.png"], b""))
    cat = tmp_path / "set" / "cat"
    links = {"more": "../../more", "d.png": "a.png", "self": ".", "up": "..", "knot": "knot"}
    for name, target in links.items():
        (cat / name).symlink_to(target)
    (tmp_path / "more" / "back").symlink_to(cat)
    assert list_images(cat) == [cat / "a.png", cat / "d.png", cat / "more" / "c.png"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(UserError, match="absent"):
        list_images(tmp_path / "absent")
