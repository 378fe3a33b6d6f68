from polytag.data_processing.sources import demo_digits


def test_demo_splits_share_no_digit_and_list_what_they_show(tmp_path):
    train, val = (
        {image.tobytes() for image in demo_digits.source_digits(s)[0]} for s in ("train", "val")
    )
    assert len(train) + len(val) == 1797 and not train & val
    demo_digits.write_split(tmp_path, "val", 5)
    for line, (picture, boxes) in zip(
        (tmp_path / "val.txt").read_text().splitlines(), demo_digits.pictures("val", 5), strict=True
    ):
        assert {int(tag[0]) for tag in line.split("\t")[1:]} == {box[0] for box in boxes}
        assert all(picture.crop(box[1:]).convert("L").getextrema()[1] > 100 for box in boxes)
