import collections
import shutil

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import polytag
from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.conversion.validation_split import choose_validation
from polytag.data_processing.records.perceptual_hashes import perceptual_hashes
from polytag.data_processing.records.split import open_split
from tests.awkward import shots
from tests.helpers import command


@given(
    st.lists(
        st.tuples(st.integers(0, 25), st.integers(0, 25), st.sets(st.integers(0, 5), max_size=2)),
        min_size=1,
        max_size=40,
    ),
    st.floats(0.05, 0.9),
)
def test_no_unit_is_ever_split(rows, fraction):
    items = [
        Item("", dict.fromkeys(tags, 1.0), 0, "", 1, None, f"g{group}", bytes([digest]))
        for group, digest, tags in rows
    ]
    chosen = choose_validation(items, 6, fraction)
    for column in (0, 1):
        sides = [
            {row[column] for row, flag in zip(rows, chosen, strict=True) if flag == side}
            for side in (True, False)
        ]
        assert not sides[0] & sides[1]
    assert not chosen.all()


def held_out(images, labels, output, **flags):
    """The names in `train` and in `val`."""
    flags = {"images": images, "labels": labels, "val_fraction": 0.1} | flags
    assert command("convert", **flags, output=output / "train") == 0
    return [{r.name for r in open_split(output / name).read()} for name in ("train", "val")]


def test_corel_is_split_fairly_and_stays_so(real_data, tmp_path):
    corel = real_data / "corel5k"
    lines = (corel / "train.txt").read_text().splitlines()
    more = (corel / "test.txt").read_text().splitlines()[:450]
    (tmp_path / "more.txt").write_text("\n".join(lines + more))
    train, val = held_out(corel / "images", corel / "train.txt", tmp_path / "before")
    tags = {line.split()[0]: line.split()[1:] for line in lines}
    counts = collections.Counter(tag for found in tags.values() for tag in found)
    rare = {name for name, found in tags.items() if any(counts[tag] <= 10 for tag in found)}
    assert 0.05 <= len(rare & val) / len(rare) <= 0.2
    _, later = held_out(corel / "images", tmp_path / "more.txt", tmp_path / "after")
    assert len(later & train) <= 0.03 * len(later)


def test_resized_and_re_encoded_copies_stay_on_one_side(real_data, tmp_path):
    rows = []
    for number, path in enumerate(sorted((real_data / "voc100/JPEGImages").iterdir())[:60]):
        shutil.copy(path, tmp_path / f"{number}-a.jpg")
        with Image.open(path) as photo:
            photo.resize((photo.width // 3, photo.height // 3)).save(tmp_path / f"{number}-b.png")
            turned, exif = photo.transpose(Image.Transpose.ROTATE_90), Image.Exif()
            exif[0x0112] = 6
            turned.save(tmp_path / f"{number}-c.jpg", quality=30, exif=exif)
        rows += [f"{number}-{copy}\t{number % 2}" for copy in ("a.jpg", "b.png", "c.jpg")]
    (tmp_path / "list.txt").write_text("\n".join(rows))
    sides = held_out(tmp_path, tmp_path / "list.txt", tmp_path / "data", val_fraction=0.3)
    train, val = ({name.partition("-")[0] for name in side} for side in sides)
    assert not train & val and 17 <= len(val) <= 19


def test_no_clip_and_no_timed_burst_lies_on_both_sides(tmp_path):
    rows = []
    for scene in range(30):
        pictures = (
            shots(scene, 25, 0.02)
            if scene < 10
            else [shots(99 * scene + n, 1, 0)[0] for n in range(3)]
        )
        for number, picture in enumerate(pictures):
            exif = Image.Exif()
            if scene >= 10:
                exif.get_ifd(0x8769)[0x9003] = f"2020:01:01 10:{scene}:0{number}"
            picture.save(tmp_path / f"{scene}-{number}.jpg", exif=exif)
            rows.append(f"{scene}-{number}.jpg\t{scene % 2}")
    (tmp_path / "list.txt").write_text("\n".join(rows))
    sides = held_out(
        tmp_path, tmp_path / "list.txt", tmp_path / "data", val_fraction=0.4, max_side=90
    )
    train, val = ({int(name.partition("-")[0]) for name in side} for side in sides)
    assert not train & val and min(val) < 10 <= max(val)
    # Shrinking has stripped the pictures of their metadata, but the records keep the time.
    taken = perceptual_hashes(open_split(tmp_path / "data/val"))["taken"]
    assert (taken > 0).sum() == 3 * sum(scene >= 10 for scene in val)


def test_look_alikes_are_not_taken_for_one_picture(tmp_path):
    forms = np.tile(np.uint8(np.arange(32) * 7), (200, 32, 1))
    for number, form in enumerate(forms):
        form[number % 32, number // 32] ^= 255
    polytag.convert_arrays(forms, np.arange(200) % 2, tmp_path / "train", val_fraction=0.2)
    assert 35 <= len(open_split(tmp_path / "val")) <= 45


def test_a_large_unit_is_held_out_as_often_as_a_small_one():
    def item(number):  # The first thousand come in fours, whose groups are chained.
        groups = f"{number}\0{number // 4 * 4}" if number < 1000 else ""
        return Item(str(number), {0: 1.0}, 0, "", 1, None, groups, None)

    chosen = choose_validation(map(item, range(2000)), 1, 0.3)
    assert abs(chosen[:1000].mean() - chosen[1000:].mean()) < 0.1


def test_every_class_keeps_a_training_image_and_a_common_one_gets_a_validation_image():
    tags = [0] * 20 + [1] * 20 + list(range(2, 62))
    items = [Item(str(n), {tag: 1.0}, 0, "", 1, None, "", None) for n, tag in enumerate(tags)]
    for seed in range(20):
        chosen = choose_validation(items, 62, 0.1, seed)
        assert set(np.array(tags)[chosen]) == {0, 1}
