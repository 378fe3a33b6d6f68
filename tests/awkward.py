"""Picture files of the kinds that decoders get wrong, all made from one photo-like picture."""

import functools
import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, PngImagePlugin

from tests.helpers import encoded


def scene(width=61, height=47, seed=0):
    """Smooth colours with some grain, and no symmetry."""
    random = np.random.RandomState(seed)
    coarse = Image.fromarray(random.randint(30, 226, (4, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth - 25 + random.randint(0, 50, smooth.shape, np.uint8))


def shots(number, count, room):
    """Returns noisy views of one scene, which move by up to `room` of its size."""
    random = np.random.RandomState(number)
    colours = random.randint(0, 256, (3, 3), np.uint8)[random.randint(0, 3, (6, 8))]
    pixels = np.asarray(Image.fromarray(colours).resize((96, 72), Image.Resampling.BICUBIC))
    free, found = (room * np.array([72, 96])).astype(int), []
    for top, left in random.randint(0, free + 1, (count, 2)):
        view = pixels[top : top + 72 - free[0], left : left + 96 - free[1]]
        found.append(Image.fromarray(np.uint8((view + 2 * random.randn(*view.shape)).clip(0, 255))))
    return found


def exif(orientation, order="<"):
    block = Image.Exif()
    block.endian, block[0x010F], block[0x0112] = order, "A camera", orientation
    return block.tobytes()


def raw_png(values, depth, colour_type, *chunks):
    """Pillow writes neither 16-bit colour nor grey of 2 or 4 bits."""

    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    height, width = values.shape[:2]
    bits = np.unpackbits(values.astype(">u2").reshape(height, -1, 1).view(np.uint8), axis=2)
    rows = np.packbits(bits[..., 16 - depth :].reshape(height, -1), axis=1)
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes())
    parts = [(b"IHDR", header), *chunks, (b"IDAT", pixels), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def _with_segment(jpeg, marker, body):
    return jpeg[:2] + marker + struct.pack(">H", len(body) + 2) + body + jpeg[2:]


def _jpegs(picture):
    plain, turned = encoded(picture, "JPEG"), encoded(picture, "JPEG", exif=exif(6))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return {
        "plain.jpg": plain,
        **{
            f"turned{n}.jpg": encoded(picture, "JPEG", exif=exif(n, "<>"[n % 2])) for n in range(10)
        },
        "large_turned.jpg": encoded(scene(403, 301), "JPEG", exif=exif(7)),
        "grey.jpg": encoded(picture.convert("L"), "JPEG", exif=exif(8)),
        "progressive.jpg": encoded(picture, "JPEG", progressive=True, subsampling=1),
        "profile.jpg": encoded(picture, "JPEG", icc_profile=profile, exif=exif(3), subsampling=0),
        "turned_preview.jpg": _with_segment(plain, b"\xff\xed", turned),
        "broken_exif.jpg": _with_segment(plain, b"\xff\xe1", b"Exif\0\0MM\0*\0\0\xff\xff"),
        "padded.jpg": turned[:20] + b"\xff\xff" + turned[20:] + b"more",
        "two_pictures.jpg": encoded(picture, "MPO", save_all=True, append_images=[scene(seed=1)]),
        "dot.jpg": encoded(picture.resize((1, 1)), "JPEG"),
        "cmyk.jpg": encoded(picture.convert("CMYK"), "JPEG"),
        "xmp.jpg": encoded(picture, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
    }


def _pngs(picture, clear, palette):
    deep = np.random.RandomState(0).randint(0, 256, (47, 61, 4)) + 256 * np.int64(clear)
    grey, notes = np.asarray(picture.convert("L")), PngImagePlugin.PngInfo()
    notes.add_text("Raw profile type exif", f"\nexif\n0\n{exif(6).hex()}", zip=True)
    return {
        "png_named.jpg": encoded(picture, "PNG"),
        "large.png": encoded(scene(403, 301), "PNG"),
        "line.png": encoded(picture.resize((300, 1)), "PNG"),
        "turned.png": encoded(picture, "PNG", exif=exif(5)),
        "turned_in_text.png": encoded(picture, "PNG", pnginfo=notes),
        "animated.png": encoded(picture, "PNG", save_all=True, append_images=[scene(seed=1)]),
        **{f"{m}.png": encoded(clear.convert(m), "PNG") for m in ("RGBA", "LA", "L", "1")},
        **{f"palette{n}.png": encoded(picture.quantize(2**n), "PNG", bits=n) for n in (1, 4, 8)},
        "palette_key.png": encoded(palette, "PNG", transparency=3),
        "palette_alpha.png": encoded(palette, "PNG", transparency=bytes(range(0, 256, 16))),
        "grey_key.png": encoded(picture.convert("L"), "PNG", transparency=int(grey[9, 9])),
        "colour_key.png": encoded(
            palette.convert("RGB"), "PNG", transparency=(*palette.getpalette()[:3],)
        ),
        **{f"grey{n}.png": raw_png(grey >> (8 - n), n, 0) for n in (2, 4)},
        "grey2_key.png": raw_png(grey >> 6, 2, 0, (b"tRNS", b"\0\1")),
        **{
            f"deep{n}.png": raw_png(deep[..., 4 - n :], 16, kind)
            for n, kind in enumerate((0, 4, 2, 6), 1)
        },
        "deep_key.png": raw_png(
            deep[..., :3], 16, 2, (b"tRNS", deep[0, 0, :3].astype(">u2").tobytes())
        ),
    }


@functools.cache
def awkward_files():
    picture, heic = scene(), io.BytesIO()
    clear = Image.merge("RGBA", [*picture.split(), scene(seed=2).getchannel(0)])
    palette, frames = picture.quantize(16), {"save_all": True, "append_images": [scene(seed=1)]}
    pillow_heif.from_pillow(picture).save(heic)
    gif = encoded(palette, "GIF")
    return {
        **_jpegs(picture),
        **_pngs(picture, clear, palette),
        **{f"{m}.bmp": encoded(clear.convert(m), "BMP") for m in ("RGB", "RGBA", "L", "1")},
        "palette.bmp": encoded(palette, "BMP"),
        "plain.gif": gif,
        "clear.gif": encoded(palette, "GIF", transparency=3, comment="x" * 300),
        "own_palette.gif": encoded(palette, "GIF", transparency=5, include_color_table=True),
        "animated.gif": encoded(picture, "GIF", loop=0, **frames),
        "inset.gif": gif[:6] + struct.pack("<HH", 80, 60) + gif[10:],
        "lossy.webp": encoded(picture, "WEBP"),
        "lossless.webp": encoded(picture, "WEBP", lossless=True),
        "clear.webp": encoded(clear, "WEBP", lossless=True),
        "turned.webp": encoded(picture, "WEBP", exif=exif(6)),
        "animated.webp": encoded(picture, "WEBP", **frames),
        "turned.tif": encoded(picture, "TIFF", exif=exif(6)),
        "float.tif": encoded(Image.fromarray(np.float32(picture.convert("L")) / 255), "TIFF"),
        "phone.heic": heic.getvalue(),
        "plain.avif": encoded(picture, "AVIF"),
    }


@functools.cache
def bad_files():
    files = awkward_files()
    whole = ("plain.jpg", "RGBA.png", "RGB.bmp", "plain.gif", "lossy.webp")
    cut = {f"cut_{name}": files[name][: len(files[name]) * 3 // 4] for name in whole}
    return cut | {"empty.jpg": b"", "page.jpg": b"<html>404</html>", "start.jpg": b"\xff\xd8\xff"}


def rgb_profile(primaries, curve):
    """An ICC profile of the XYZ of red, green and blue, and of one curve's tag for all three."""
    white = b"XYZ \0\0\0\0" + fixed_point(0.9642, 1, 0.8249)
    tags = {b"wtpt": white} | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], curve)
    for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        tags[name] = b"XYZ \0\0\0\0" + fixed_point(*xyz)
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table, at = table + name + struct.pack(">II", at, len(data)), at + len(data)
    header = struct.pack(">I4x4s12s12x4s28x", at, b"\2\x10", b"mntrRGB XYZ ", b"acsp") + white[8:]
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def fixed_point(*values):
    return np.round(np.array(values) * 65536).astype(">i4").tobytes()


def formula(kind, *parameters):
    return b"para" + struct.pack(">4xH2x", kind) + fixed_point(*parameters)


P3_PRIMARIES = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
DISPLAY_P3 = rgb_profile(P3_PRIMARIES, formula(3, 2.4, 0.9479, 0.0521, 0.0774, 0.0405))


def in_profile(picture, profile, kind="JPEG", **options):
    """A file that a viewer shows as the sRGB `picture`."""
    ends = ImageCms.createProfile("sRGB"), io.BytesIO(profile)
    moved = ImageCms.profileToProfile(picture, *ends, ImageCms.Intent.RELATIVE_COLORIMETRIC)
    return encoded(moved, kind, icc_profile=profile, quality=100, subsampling=0, **options)


def raw_file(picture, orientation=1, tags=()):
    """A DNG as cameras lay it out: a thumbnail, previews of two sizes, and tiles of sensor data."""
    described = {50706: b"\1\4\0\0", 0x0112: orientation, **dict(tags)}
    first = encoded(picture.resize((4, 3)), "TIFF", tiffinfo=described)
    tile = encoded(Image.new("RGB", (256, 256)), "JPEG")
    previews = encoded(picture.resize((8, 6)), "JPEG") + encoded(picture, "JPEG", quality=95)
    return first + previews + b"\xff\xd8\xff noise" + tile * 4
