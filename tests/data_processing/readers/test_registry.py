from polytag.data_processing.readers import READERS
from polytag.data_processing.readers.base import Entry, Reader


class ArrowReader(Reader):
    @classmethod
    def claims(cls, probe):
        return " => " in probe.start

    def entries(self):
        for line, text in self.text().lines():
            tag, name = text.split(" => ")
            yield Entry(name, [(tag, 1.0)], f"line {line}")


def test_a_new_reader_is_detected_and_can_be_asked_for(photos, converted, tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, "arrows", f"{__name__}:ArrowReader")
    (tmp_path / "labels.txt").write_text("cat => a.jpg\ndog => d.jpg\n")
    for flags in ({}, {"format": "arrows"}):
        found = converted(images=photos, labels=tmp_path / "labels.txt", **flags)
        assert found == {"a.jpg": {"cat": 1}, "d.jpg": {"dog": 1}}
