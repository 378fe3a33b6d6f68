"""The demo's pictures: real handwritten digits, several to a picture.

The digits are scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set
(E. Alpaydin and C. Kaynak).
"""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from polytag.support.errors import UserError
from polytag.support.files import atomic_open
from polytag.support.ownership import Kind, claim, first_lines

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIZE, _CELL, _VALIDATION_SHARE = 96, 48, 0.2
Box = tuple[int, int, int, int, int]  # The digit, then x0, y0, x1, y1.


def source_digits(split: str) -> tuple[np.ndarray, np.ndarray]:
    """8x8 images and their labels. "train" and "val" share none."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError("the demo needs scikit-learn: pip install scikit-learn") from None
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    held_out = round(_VALIDATION_SHARE * len(order))
    chosen = order[:held_out] if split == "val" else order[held_out:]
    return (digits.images[chosen] * (255 / 16)).astype(np.uint8), digits.target[chosen]


def pictures(split: str, count: int) -> Iterator[tuple[Image.Image, list[Box]]]:
    """One to three digits of random size and colour, each in its own quarter."""
    images, labels = source_digits(split)
    random = np.random.RandomState(int(split == "val"))
    for _ in range(count):
        picture = Image.new("RGB", (SIZE, SIZE), tuple(random.randint(0, 50, 3).tolist()))
        boxes = []
        for cell in random.permutation(4)[: random.randint(1, 4)]:
            source, side = random.randint(len(labels)), random.randint(34, 43)
            x, y = (int(_CELL * at + random.randint(_CELL - side + 1)) for at in divmod(cell, 2))
            ink = Image.fromarray(images[source]).resize((side, side), Image.Resampling.BICUBIC)
            picture.paste(tuple(random.randint(150, 256, 3).tolist()), (x, y), ink)
            boxes.append((int(labels[source]), x, y, x + side, y + side))
        yield picture, boxes


def _is_picture(path: Path) -> bool:
    """The demo's own class list vouches for the pictures of its size."""
    classes = path.parents[2] / "classes.txt"
    with contextlib.suppress(UnidentifiedImageError), Image.open(path) as picture:
        return _CLASSES.holds(classes) and picture.size == (SIZE, SIZE)
    return False


def _lines_like(noun: str, pattern: str) -> Kind:
    return Kind(noun, lambda path: all(re.fullmatch(pattern, line) for line in first_lines(path)))


_CLASSES = Kind("the demo's classes", lambda path: first_lines(path) == [f"{n}\n" for n in NAMES])
_LIST = _lines_like("the demo's list", r"(train|val)/\d{5,}\.jpg(\t\d:1){1,3}\n")
_BOXES = _lines_like(
    "the demo's boxes", r"(name,x0,y0,x1,y1,digit|(train|val)/\d{5,}\.jpg(,\d+){4},[a-z]+)\n"
)


def outputs(folder: Path, split: str, count: int) -> dict[Path, Kind]:
    """What `write_split` writes."""
    found = {folder / "classes.txt": _CLASSES, folder / f"{split}.txt": _LIST}
    found[folder / f"{split}_boxes.csv"] = _BOXES
    names = (folder / "images" / split / f"{number:05d}.jpg" for number in range(count))
    return found | dict.fromkeys(names, Kind("a picture of the demo", _is_picture))


def write_split(folder: Path, split: str, count: int) -> None:
    """Writes classes.txt, SPLIT.txt, SPLIT_boxes.csv and images/SPLIT/*.jpg."""
    claim(wanted := outputs(folder, split, count))
    classes, listing_path, table_path, *picture_paths = wanted
    with atomic_open(classes) as stream:
        print(*NAMES, sep="\n", file=stream)
    with atomic_open(listing_path) as listing, atomic_open(table_path) as table:
        print("name,x0,y0,x1,y1,digit", file=table)
        for path, (picture, boxes) in zip(picture_paths, pictures(split, count), strict=True):
            # Writing to a file itself, Pillow can miss that the disk is full.
            picture.save(encoded := io.BytesIO(), "JPEG", quality=92)
            with atomic_open(path, "wb") as stream:
                stream.write(encoded.getvalue())
            name, tags = f"{split}/{path.name}", (f"{d}:1" for d in sorted({b[0] for b in boxes}))
            print(name, *tags, sep="\t", file=listing)
            for digit, *corners in boxes:
                print(name, *corners, NAMES[digit], sep=",", file=table)
