import pytest

from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.text import TextFile
from polytag.support import limits
from polytag.support.errors import UserError

NAMES = ["fern", "tall grass", "no"]
FROM_0, FROM_1, SPARSE = [0, 1, 2], [1, 2, 3], [15, 907, 3320]
FORMS = {
    "comments.txt": ("# kinds\nfern\n## wet\ntall grass\nno\n", FROM_0),
    "singular.csv": ("Label\nfern\ntall grass\nno\n", FROM_0),
    "titled.csv": ("My plants,\n\nlabel,\nfern,\ntall grass,\nno,", FROM_0),
    "counts.csv": ("tag,count\nfern,9\ntall grass,4\nno,4\n", FROM_0),
    "from one.csv": ("id,name\n1,fern\n2,tall grass\n3,no\n", FROM_1),
    "label as id.csv": ("label,name\n1,fern\n2,tall grass\n3,no\n", FROM_1),
    "gaps.csv": ("tag_id,name,category\n907,tall grass,0\n15,fern,0\n3320,no,4\n", SPARSE),
    "spaced.txt": ("1 fern\n2 tall grass\n3 no\n", FROM_1),
    "colons.txt": ("0: fern\n1: tall grass\n2: no\n", FROM_0),
    "numbers last.txt": ("tall grass 2\nfern 1\nno 3\n", FROM_1),
    "python.txt": ("{0: 'fern',\n 1: 'tall grass',\n 2: 'no'}", FROM_0),
    "labelmap.txt": ("# label:color\nfern:1,2,3::\ntall grass:4,5,6::\nno:::\n", FROM_0),
    "map.pbtxt": (
        "item {\n id: 15\n name: 'fern'\n}\n"
        "item { name: '/m/0' id: 907 display_name: \"tall grass\" "
        "keypoints { id: 1 } }\n# item { id: 2 }\nitem {\n id: 3320\n name: 'no'\n}",
        SPARSE,
    ),
    "list.yaml": ("nc: 3\ntrain: ../x\nnames: [fern, tall grass, no]\n", FROM_0),
    "mapping.yml": ("names:\n  0: fern  # green\n  1: tall grass\n  2: no\n", FROM_0),
    "list.json": ('["fern", "tall grass", "no"]', FROM_0),
    "config.json": ('{"id2label": {"1": "tall grass", "0": "fern", "2": "no"}, "x": 1}', FROM_0),
    "to ids.json": ('{"no": 3, "fern": 1, "tall grass": 2}', FROM_1),
    "synsets.json": ('{"0": ["n1", "fern"], "1": ["n2", "tall grass"], "2": ["n3", "no"]}', FROM_0),
    "categories.json": (
        '{"categories": [{"id": 15, "name": "fern"}, {"id": 907, "name": "tall grass"},\n'
        '{"id": 3320, "name": "no"}]}',
        SPARSE,
    ),
}


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_class_list(TextFile(tmp_path / name))


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_names_and_their_numbers(tmp_path, name, encoding, line_end):
    text, numbers = FORMS[name]
    classes = read(tmp_path, name, text.replace("\n", line_end), encoding)
    assert classes.names == NAMES
    assert [classes.find(number) for number in numbers] == FROM_0
    assert [classes.find(str(number)) for number in numbers] == FROM_0


@pytest.mark.parametrize(
    "names",
    [
        ["#sunset", "#beach"],
        ["1 star", "2 stars", "3 stars"],
        ["type 1", "type 2"],
        ["16:9", "4:3"],
        ["[unknown]", "cat"],
        ["tag, label", "cat", "dog"],
        ["Boeing 747", "Airbus 320"],
    ],
    ids=lambda names: names[0],
)
def test_names_that_look_like_syntax_stay_names(tmp_path, names):
    assert read(tmp_path, "classes.txt", "\n".join(names)).names == names


def test_a_number_below_the_first_id_is_no_class(tmp_path):
    assert read(tmp_path, "classes.csv", FORMS["from one.csv"][0]).find(0) is None


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "names: [a\nnc: 2\n", "line 2: not YAML"),
        ("a.yaml", "nc: 2\ntrain: x\n", "no list of class names"),
        ("a.yaml", "[" * 100_000, "nest"),
        ("a.yaml", "- a\n" * (limits.MAX_YAML_BYTES // 4 + 1), "limit of 4,194,304 bytes"),
        ("a.yaml", "a: &a [x, x, x]\nb: &b [*a, *a, *a]\nnames: [*b, *b, *b]", "no list of class"),
        ("a.json", '["a",\n"b",]', "line 2: not JSON"),
        ("a.txt", "Plants\na:1,2,3::\nb:4,5,6::", "line 1: 'Plants' is not like the other"),
        ("a.json", '{"a": 1, "b": 1}', "both have the id 1"),
    ],
    ids=lambda value: value[:16],
)
def test_bad_documents_are_refused_by_cause(tmp_path, name, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, name, text)
