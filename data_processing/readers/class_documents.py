"""Class lists in JSON, YAML and the label maps of detection tools."""

import json
import re
from typing import Any

import yaml

from polytag.data_processing.readers.class_lists import ClassList, numbered_classes, plain_classes
from polytag.data_processing.readers.json_files import load_json, too_deep
from polytag.data_processing.readers.text import TextFile, header_key, whole_number
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_DOCUMENT_BYTES, MAX_NESTING, MAX_YAML_BYTES

# The keys under which a larger document has its classes, in order of preference.
CLASS_KEYS = (
    *("names", "classes", "classnames", "id2label", "idxtoclass", "label2id", "classtoidx"),
    *("categories", "labelnames", "labelmap", "labels", "tags", "metainfo"),
)
_NAME_KEYS = ("displayname", "name", "classname", "label", "title", "tag", "class")
_MAP_TOKEN = re.compile(r"""#.*|([{}])|\b(\w+)\s*:\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\d+)""")
_NUMBERED_LINE = re.compile(r"(\d{1,18})\s*:\s*([^\d\s].*|(?<=\s)\d.*)", re.ASCII)
_COLOURED_LINE = re.compile(r'"?([^:"]+?) ?:( ?\d+,\d+,\d+|(?! ?\d\d:\d\d:)[^:]*:[^:]*:[^:]*)')


def _load_yaml(file: TextFile) -> Any:
    """All values stay text, so that the classes `no` and `007` keep their names."""
    text, loader = file.whole(MAX_YAML_BYTES, "YAML"), getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise UserError(f"{file.path} is nested deeper than the limit of {MAX_NESTING}")
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"not YAML ({getattr(error, 'problem', None) or error})"
        raise file.error(mark.line + 1 if mark else 1, cause) from None


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and value != ""


def _number(value: Any) -> int | None:
    return whole_number(str(value)) if isinstance(value, str | int | float) else None


def _name_and_id(item: Any) -> tuple[Any, Any]:
    """Of "cat", {"id": 3, "name": "cat"} or ["n02123045", "cat"]."""
    if isinstance(item, dict):
        fields = {header_key(str(key)): value for key, value in item.items()}
        ids = (fields[key] for key in ("id", "index", "classid", "labelid") if key in fields)
        return next((fields[key] for key in _NAME_KEYS if key in fields), None), next(ids, None)
    return (item[1], item[0]) if isinstance(item, list) and len(item) == 2 else (item, None)


def _listing_in(content: Any) -> Any:
    for _ in range(3):
        if isinstance(content, dict):
            inner = {
                header_key(str(k)): v for k, v in content.items() if isinstance(v, dict | list)
            }
            content = next((inner[key] for key in (*CLASS_KEYS, "label") if key in inner), content)
    return content


def _maps_to_numbers(content: dict[Any, Any]) -> bool:
    keys_count = [_number(key) for key in content] == list(range(len(content)))
    return not keys_count and all(_number(value) is not None for value in content.values())


def classes_in(content: Any, where: object) -> ClassList:
    """From a list of names or objects, or a mapping between names and ids in either direction."""
    content = _listing_in(content)
    if isinstance(content, list):
        listed = [_name_and_id(item) for item in content]
    elif not isinstance(content, dict):
        listed = [(None, None)]
    elif _maps_to_numbers(content):
        listed = list(content.items())
    else:
        listed = [(_name_and_id(value)[0], key) for key, value in content.items()]
        unnumbered = any(_number(key) is None for key in content)
        if unnumbered and {"nc", "train", "val", "path"} & content.keys():
            listed = [(None, None)]
    if not all(_is_text(name) for name, _ in listed):
        raise UserError(f"{where} has no list of class names, neither alone nor under `names`")
    names, numbers = [str(name) for name, _ in listed], [_number(key) for _, key in listed]
    if None in numbers:
        ids = [str(key) for _, key in listed if _is_text(key)]
        return plain_classes(names, ids if len(ids) == len(names) else [])
    by_number: dict[Any, str] = {}
    for number, name in zip(numbers, names, strict=True):
        if (other := by_number.setdefault(number, name)) != name:
            raise UserError(
                f"{where}: {quoted(other)} and {quoted(name)} both have the id {number}"
            )
    return numbered_classes(by_number)


def _label_map(file: TextFile) -> ClassList:
    """TensorFlow's `item { id: 1 name: "cat" }`."""
    text = file.whole(MAX_DOCUMENT_BYTES, "a label map")
    listed: list[dict[str, str]] = []
    depth = 0
    for brace, key, value in _MAP_TOKEN.findall(text):
        listed += [{}] if brace == "{" and not depth else []
        depth += {"{": 1, "}": -1}.get(brace, 0)
        if key and depth == 1:
            listed[-1][key] = re.sub(r"\\(.)", r"\1", value[1:-1]) if value[0] in "'\"" else value
    return classes_in(listed, file.path)


def _is_json(file: TextFile) -> bool:
    """A .txt file in brackets may also be Python's, which reads as YAML."""
    try:
        text = file.whole(MAX_DOCUMENT_BYTES, "a class list in brackets")
        return too_deep(text) or json.loads(text) is not None
    except json.JSONDecodeError:
        return False


def _patterned(file: TextFile, pattern: re.Pattern[str]) -> ClassList:
    """Lines such as CVAT's "cat:128,0,0::", or "3: cat"."""
    found = []
    for line, text in file.lines():
        if _is_content(text) and (match := pattern.fullmatch(text)):
            found.append(match[1] if pattern is _COLOURED_LINE else [match[1], match[2]])
        elif _is_content(text):
            raise file.error(line, f"{quoted(text)} is not like the other lines")
    return classes_in(found, file.path)


def _is_content(text: str) -> bool:
    return bool(text.strip(",;")) and not text.startswith(("#", '"#', "sep="))


def read_class_document(file: TextFile) -> ClassList | None:
    """None if the file is a plain list or a table."""
    ending = file.path.suffix.lower()
    lines = list(filter(_is_content, file.sample()))
    start = "".join(lines[:2])
    in_brackets = re.match(r"""\{\s*["'\d]|\[\s*["'{]""", start)
    if ending == ".json" or (in_brackets and _is_json(file)):
        return classes_in(load_json(file), file.path)
    if ending in (".yaml", ".yml") or in_brackets or any(t.startswith("names:") for t in lines):
        return classes_in(_load_yaml(file), file.path)
    if re.match(r"item\s*:?\s*\{", start):
        return _label_map(file)
    for pattern in (_COLOURED_LINE, _NUMBERED_LINE):
        if sum(bool(pattern.fullmatch(text)) for text in lines) * 2 > len(lines):
            return _patterned(file, pattern)
    return None
