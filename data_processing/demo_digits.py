"""The demo's pictures: real handwritten digits, several to a picture.

The digits are scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set
(E. Alpaydin and C. Kaynak).
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from polytag.support.errors import UserError
from polytag.support.files import atomic_open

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


def write_split(folder: Path, split: str, count: int) -> None:
    """Writes images/SPLIT/*.jpg, SPLIT.txt, SPLIT_boxes.csv and classes.txt."""
    (folder / "images" / split).mkdir(parents=True, exist_ok=True)
    with (
        atomic_open(folder / f"{split}.txt") as listing,
        atomic_open(folder / f"{split}_boxes.csv") as table,
    ):
        print("name,x0,y0,x1,y1,digit", file=table)
        for number, (picture, boxes) in enumerate(pictures(split, count)):
            name = f"{split}/{number:05d}.jpg"
            picture.save(folder / "images" / name, quality=92)
            tags = (f"{digit}:1" for digit in sorted({box[0] for box in boxes}))
            print(name, *tags, sep="\t", file=listing)
            for digit, *corners in boxes:
                print(name, *corners, NAMES[digit], sep=",", file=table)
    with atomic_open(folder / "classes.txt") as stream:
        print(*NAMES, sep="\n", file=stream)
