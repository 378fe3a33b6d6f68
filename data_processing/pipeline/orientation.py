"""A photo's EXIF orientation, read and applied in TensorFlow ops."""

import tensorflow as tf

from polytag.data_processing.pipeline.file_bytes import FileBytes, jpeg_segment, refuse_if

_ORIENTATION, _SHORT, _LONG = 0x0112, 3, 4
_ENTRY = 12  # Bytes: tag, type, count and value.
_TIFF_HEADERS = (b"II*\0", b"MM\0*")
_EXIF = b"Exif\0\0"
_APP1 = 0xE1


def _stated_in(exif: tf.Tensor) -> tf.Tensor:
    """The orientation in an EXIF block, or -1 if it has none."""
    block = FileBytes(exif)
    block = FileBytes(block.text(tf.where(block.has(0, _EXIF), len(_EXIF), 0)))
    little = block.has(0, b"II")
    directory = block.number(4, 4, little)
    entries = directory + 2 + _ENTRY * tf.range(block.number(directory, 2, little))
    found = tf.equal(block.number(entries, 2, little), _ORIENTATION)
    found &= (entries + _ENTRY <= block.size) & block.has(0, *_TIFF_HEADERS)
    entry = tf.reduce_max(tf.where(found, entries, -1))

    def value() -> tf.Tensor:
        kind, count = block.number(entry + 2, 2, little), block.number(entry + 4, 4, little)
        odd = (kind < _SHORT) | (kind > _LONG) | tf.not_equal(count, 1)
        refuse_if(odd, "an EXIF orientation of an unusual type")
        short, long = (block.number(entry + 8, size, little) for size in (2, 4))
        return tf.where(tf.equal(kind, _SHORT), short, long)

    return tf.cond(entry >= 0, value, lambda: tf.constant(-1))


def _or_upright(
    stated: tf.Tensor, file: FileBytes, unreadable: tuple[bytes, ...] = ()
) -> tf.Tensor:
    """Without an orientation in EXIF, Pillow takes one from other metadata."""
    in_xmp = tf.strings.substr(file.after_each(b"tiff:Orientation"), 0, 3)
    turned = [f"{opening}{number}".encode() for opening in ('="', ">") for number in range(2, 9)]
    signs = [tf.equal(tf.strings.substr(in_xmp, 0, len(text)), text) for text in turned]
    elsewhere = tf.reduce_any(signs) | file.contains(*unreadable)
    refuse_if(
        (stated < 0) & elsewhere, "an image whose orientation may lie outside of its EXIF block"
    )
    return tf.where((stated >= 1) & (stated <= 8), stated, 1)


def jpeg_orientation(file: FileBytes) -> tf.Tensor:
    end, exif = jpeg_segment(file, _APP1, _EXIF)
    return _or_upright(_stated_in(exif), FileBytes(file.text(0, end)))


def png_orientation(file: FileBytes) -> tf.Tensor:
    """Compressed pixels may spell the chunk's name by chance, but not with a header after it."""
    pieces = file.after_each(b"eXIf")
    starts = tf.strings.substr(pieces, 0, 4)[:, None]
    chunks = tf.boolean_mask(pieces, tf.reduce_any(tf.equal(starts, [*_TIFF_HEADERS, b"Exif"]), 1))
    stated = _stated_in(tf.concat([[b""], chunks], 0)[-1])
    return _or_upright(stated, file, (b"Raw profile type exif", b"XML:com.adobe.xmp\0\1"))


def upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    # For each orientation from 1: the axes to reverse, after swapping them from 5 on.
    axes: list[list[int]] = [[], [1], [0, 1], [0], [], [1], [0, 1], [0]]

    def turn(number: int) -> tf.Tensor:
        swapped = tf.transpose(pixels, [1, 0, 2]) if number >= 4 else pixels
        return tf.reverse(swapped, axes[number]) if axes[number] else swapped

    return tf.switch_case(orientation - 1, [lambda n=n: turn(n) for n in range(8)])
