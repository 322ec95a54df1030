import struct

import numpy as np
import pytest
from PIL import ExifTags, Image
from skimage import data

import d2py
from d2py.data import photo_files, read_photo
from d2py.data.photos import SUFFIXES

RGB = data.astronaut()[:96, 100:228]
GREY = RGB[..., 1]


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, RGB[:, ::-1]),
        (3, RGB[::-1, ::-1]),
        (5, RGB.swapaxes(0, 1)),
        (6, np.rot90(RGB)),
        (8, np.rot90(RGB, -1)),
    ],
)
@pytest.mark.parametrize("suffix", ["JPG", "png", "tif"])
def test_exif_rotation(tmp_path, orientation, stored, suffix):
    exif, path = Image.Exif(), tmp_path / f"照片 é.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == "JPG" else {}
    Image.fromarray(stored).save(path, exif=exif, **options)
    np.testing.assert_allclose(read_photo(path), RGB, atol=5)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_photo(image), read_photo(str(path)))


@pytest.mark.filterwarnings("error")
def test_colour_modes(tmp_path):
    colours = np.uint8([[255, 0, 0], [0, 90, 0], [7, 8, 9], [1, 2, 250]])
    palette = Image.fromarray(GREY // 64)
    palette.putpalette(colours.tobytes())
    palette.info["transparency"] = bytes([255, 128, 255, 255])
    grey = np.dstack([GREY] * 3)
    cases = {
        "grey.png": (Image.fromarray(GREY), grey),
        "deep.png": (Image.fromarray(GREY.astype(np.uint16) * 257), grey),
        "palette.png": (palette, colours[GREY // 64]),
        "alpha.png": (Image.fromarray(np.dstack([RGB, GREY])), RGB),
        "print.tiff": (Image.fromarray(RGB).convert("CMYK"), RGB),
    }
    for name, (image, expected) in cases.items():
        image.save(tmp_path / name)
        np.testing.assert_array_equal(read_photo(tmp_path / name), expected, name, strict=True)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_truncated_file_is_named(tmp_path, suffix, share):
    path = tmp_path / f"holiday.{suffix}"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(d2py.Error, match=f"holiday.{suffix}"):
        read_photo(path)


@pytest.mark.parametrize(
    "photo", [RGB / 255, RGB.transpose(2, 0, 1), RGB[None], RGB[:0], None, "missing.jpg", b"GIF"]
)
def test_what_is_no_photo(photo):
    with pytest.raises(d2py.Error):
        read_photo(photo)


def test_arrays():
    np.testing.assert_array_equal(read_photo(RGB[..., ::-1]), np.flip(RGB, 2))
    np.testing.assert_array_equal(read_photo(np.dstack([RGB, GREY])), RGB)
    np.testing.assert_array_equal(read_photo(GREY), np.dstack([GREY] * 3))


def test_folder_with_other_files(tmp_path):
    (tmp_path / "album.jpg").mkdir()
    for name in ["notes.txt", "._b.JPG", "Thumbs.db"]:
        (tmp_path / name).touch()
    with pytest.raises(d2py.Error, match="holds no photo"):
        photo_files(tmp_path)
    for name in ["b.JPG", "ü.jpeg", "a.png"]:
        (tmp_path / name).touch()
    assert [path.name for path in photo_files(tmp_path)] == ["a.png", "b.JPG", "ü.jpeg"]
    with pytest.raises(d2py.Error, match="not a folder"):
        photo_files(tmp_path / "a.png")


STORED = {  # how a file of each orientation holds an upright picture
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "I;16", "I;16B", "RGB", "RGBA", "CMYK"])
def test_turned_tiffs(tmp_path, mode, compression):
    def picture(pixels):
        if mode.startswith("I;16"):
            deep = pixels[..., 1].astype(np.uint16) * 257
            return Image.fromarray(deep.astype(">u2" if mode == "I;16B" else "<u2"))
        return Image.fromarray(pixels).convert(mode, dither=Image.Dither.NONE)

    expected = np.dstack([GREY] * 3) if "16" in mode else np.array(picture(RGB).convert("RGB"))
    for orientation, store in STORED.items():
        path = tmp_path / f"{orientation}.tif"
        picture(store(RGB)).save(path, tiffinfo={274: orientation}, compression=compression)
        with Image.open(path) as image:
            for photo in (path, path.read_bytes(), image, image):
                np.testing.assert_array_equal(read_photo(photo), expected, f"{orientation}")
            assert image.filename == str(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation_type", [1, 3, 4])  # byte, short (the standard), long
def test_mistyped_exif_tags(tmp_path, suffix, orientation_type):
    tags = [
        struct.pack("<HHII", ExifTags.Base.Orientation, orientation_type, 1, 6),
        struct.pack("<HHI4s", ExifTags.Base.ResolutionUnit, 2, 3, b"in"),  # text for a number
    ]
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
    path = tmp_path / f"portrait.{suffix}"
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif, quality=100, subsampling=0, lossless=True)
    np.testing.assert_allclose(read_photo(path), RGB, atol=5)


def test_every_listed_format_is_found_and_read(tmp_path):
    for suffix in SUFFIXES:
        Image.fromarray(RGB).save(tmp_path / f"photo{suffix.upper()}")
    Image.fromarray(RGB).save(tmp_path / "folder.ico")
    files = photo_files(tmp_path)
    assert {".MPO", ".JP2", ".PPM"} < {path.suffix for path in files}
    assert len(files) == len(SUFFIXES)
    for path in files:
        assert np.abs(read_photo(path) - RGB.astype(int)).mean() < 5, path


def test_sixteen_bit_pgm():
    file = b"P5 128 96 65535 " + (GREY.astype(np.uint16) * 257).astype(">u2").tobytes()
    np.testing.assert_array_equal(read_photo(file)[..., 0], GREY)


def test_heic_counts_once_pillow_can_read_it(tmp_path, monkeypatch):
    (tmp_path / "IMG_1.HEIC").touch()
    monkeypatch.delitem(Image.EXTENSION, ".heic", raising=False)
    with pytest.raises(d2py.Error, match="register_heif_opener"):
        photo_files(tmp_path)
    monkeypatch.setitem(Image.EXTENSION, ".heic", "HEIF")
    assert photo_files(tmp_path) == [tmp_path / "IMG_1.HEIC"]
