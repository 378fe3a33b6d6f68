"""The picture formats that polytag opens, and the names of those that it refuses."""

import io
import re

from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from polytag.data_processing.images import raw_files
from polytag.data_processing.images.raw_files import RAW_ENDINGS

ENDINGS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".jfif", ".ppm"),
    *(".pgm", ".jpe", ".heic", ".heif", ".hif", ".avif"),
)
# A table may list these, though the pictures have since been saved under one of those above.
OTHER_ENDINGS = (
    *(".jxl", ".jp2", ".psd", ".svg", ".dcm", ".dicom", ".exr", ".tga", ".ico"),
    *RAW_ENDINGS,
)
# A closed list: some of Pillow's other plug-ins start external programs.
_FORMATS = ("PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL)
_SIGNATURES = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc",
    "a TIFF of an unusual kind (many bands, or floats in colour)": rb"II[*+]\0|MM\0[*+]",
    "DICOM": rb".{128}DICM",
    "NIfTI": rb".{344}n[+i]1\0",
    "FITS": rb"SIMPLE  =",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "Photoshop (PSD)": rb"8BPS",
    "GIMP (XCF)": rb"gimp xcf",
    "an icon (ICO or ICNS)": rb"\0\0\x01\0[^\0]\0|icns",
    "QOI": rb"qoif",
    "DDS": rb"DDS ",
    "PCX": rb"\x0a[\0-\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda",
    "TGA": rb".*TRUEVISION-XFILE\.\0\Z",
    "SVG": rb"(?!.*<html).*<svg[\s>]",
    "PDF": rb"%PDF-",
    "PostScript (EPS)": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a NumPy array": rb"\x93NUMPY",
    "a video": rb"....ftyp(?!avi[fs])|RIFF....AVI |\x1a\x45\xdf\xa3",
    "an archive (ZIP or gzip)": rb"PK\x03\x04|\x1f\x8b",
}


class BadImage(ValueError):
    """The reason why a file cannot be used as a picture."""


class TooLarge(BadImage):
    """It has more pixels than a limit allows."""


def _refusal(name: str) -> BadImage:
    return BadImage(f"{name}, which polytag does not read; save it as JPEG or PNG")


def _unknown(data: bytes) -> BadImage:
    ends = data[:1024] + data[-18:]
    for name, signature in _SIGNATURES.items():
        if re.match(signature, ends, re.DOTALL):
            return _refusal(name)
    if data.startswith(b"version https://git-lfs"):
        return BadImage("not an image but a Git LFS pointer; run `git lfs pull`")
    markup = data[:200].lstrip().startswith(b"<")
    return BadImage("not an image" + (" (HTML or XML)" if markup else ""))


def viewable(data: bytes) -> bytes:
    """Returns the file itself, or a RAW file's preview. Raises BadImage."""
    if is_jpeg(data) or not raw_files.is_raw(data):
        return data
    if preview := raw_files.preview(data):
        return preview
    raise _refusal("a camera's RAW file without a JPEG preview")


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


def open_picture(data: bytes) -> Image.Image:
    """Reads the header. Raises BadImage for another format, and what Pillow does for damage."""
    if not data:
        raise BadImage("empty file")
    if is_jpeg(data):  # Nearly all pictures, so they skip the search.
        return JpegImageFile(io.BytesIO(data))
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if not _HEIF.match(data):
            raise _unknown(data) from None
        # It is slow to import, and used without registering, which would change the host's Pillow.
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))
    return picture
