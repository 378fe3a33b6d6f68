"""What separates the tags of a cell. The evidence is whether the parts recur on their own."""

import collections
import re
import shlex
from collections.abc import Collection, Iterable

from polytag.support.console import log
from polytag.support.errors import UserError, quoted

Cells = Iterable[tuple[str, str]]  # Each with its place.
NONE = "\0"
MOST_REMEMBERED = 5000  # Different cells or tags, as evidence.
_NAMES = {"space": " ", "tab": "\t", "none": NONE}
_CODED = re.compile(r"[\d_]")  # Where names have these, they have no spaces.
_USUAL = ("|", ";", ",")
_NARROW = str.maketrans("，、；｜\u3000", ",,;| ")  # As East Asian keyboards type the usual marks.
_TWINS = {",": "，、", ";": "；", "|": "｜"}
_NEVER_IN_NAMES, _RARE_IN_NAMES, _COMMON_IN_NAMES = "#", "\t^~+/&·|;,", " _-:"


def stated_separator(flag: str) -> str:
    return _NAMES.get(flag, flag)


def _flag(mark: str) -> str:
    name = next((name for name, each in _NAMES.items() if each == mark), mark)
    return f"--tag_separator={shlex.quote(name)}"


def split_text(text: str, separator: str) -> list[str]:
    """A new line always separates. Of several marks, each one does, and so does its wide form."""
    if separator == " ":
        return text.split()
    if not text.isascii():
        separator += "".join(_TWINS.get(mark, "") for mark in separator)
    if len(separator) == 1:
        parts = text.replace("\n", separator).split(separator)
    else:
        marks = re.escape(separator)
        parts = re.split(f"{marks}|\n" if separator.strip().isalpha() else f"[{marks}\n]", text)
    return [tag for part in parts if (tag := part.strip())]


def _free_parts(lists: Collection[list[str]]) -> set[str]:
    """Those that stand alone or change their place. "bear" only ever ends "polar bear"."""
    places = collections.defaultdict(set)
    for parts in lists:
        for at, part in enumerate(parts):
            places[part].add((at == 0, at == len(parts) - 1))
    joined = {part for parts in lists if len(parts) > 1 for part in parts}
    return {part for part in joined if len(places[part]) > 1}


def splits_well(texts: Collection[str], mark: str) -> bool:
    """Whether the texts are combinations of fewer parts."""
    lists = [split_text(text, mark) for text in texts]
    free, saved = _free_parts(lists), len(texts) - len({p for parts in lists for p in parts})
    return bool(free) and (saved > 0 or (saved == 0 and len(free) > 1))


def _combines_words(texts: Collection[str]) -> bool:
    """Says whether most texts with spaces are lists. "Navy Blue" beside "Blue" is a name."""
    lists = [text.split() for text in texts]
    free, joined = _free_parts(lists), [parts for parts in lists if len(parts) > 1]
    are_free = 2 * sum(map(free.issuperset, joined)) > len(joined)
    are_few = 3 * len({part for parts in lists for part in parts}) <= 2 * len(texts)
    return splits_well(texts, " ") and (are_free or are_few)


def _warn_of_joined(where: object, example: str, mark: str) -> None:
    log.warning(
        "%s: %s is taken as one tag. If it is several, give %s; %s keeps it so",
        *(where, quoted(example), _flag(mark), _flag(NONE)),
    )


def warn_of_joined_tags(where: object, tags: Collection[str]) -> None:
    """Of tags that were left whole, and look like several."""
    for mark in _NEVER_IN_NAMES + _RARE_IN_NAMES + _COMMON_IN_NAMES:
        joined = [tag for tag in tags if mark in tag and len(split_text(tag, mark)) > 1]
        if not joined:
            continue
        frequent = len(joined) * 10 >= len(tags)
        if mark in _COMMON_IN_NAMES or not frequent:
            doubtful = splits_well(tags, mark)
        else:
            doubtful = mark in _NEVER_IN_NAMES or bool(
                _free_parts([split_text(t, mark) for t in tags])
            )
        if doubtful:
            _warn_of_joined(where, min(joined), mark)
            return


def warn_of_other_marks(where: object, tags: Collection[str], stated: str) -> None:
    """Warns where the stated separator leaves whole what another mark would make known tags of."""
    for mark in _USUAL if stated != NONE and not stated.strip().isalpha() else ():
        lists = ((tag, split_text(tag, mark)) for tag in tags)
        if joined := [t for t, parts in lists if parts[1:] and all(p in tags for p in parts)]:
            log.warning(
                "%s: %s is taken as one tag. If it is several, give %s",
                *(where, quoted(min(joined)), _flag(stated + mark)),
            )
            return


def _warn_of_split_names(where: object, texts: Collection[str], mark: str, promised: bool) -> None:
    """Of cells that were split, though their parts never part. A title's promise counts too."""
    lists = {text: split_text(text, mark) for text in texts}
    free = _free_parts(lists.values()) if promised or splits_well(texts, mark) else set()
    joined = [text for text, parts in lists.items() if len(parts) > 1]
    bound = [text for text in joined if free.isdisjoint(lists[text]) and not _CODED.search(text)]
    if bound and len(bound) * 2 >= len(joined):
        log.warning(
            "%s: %s is taken as several tags. If it is one, give %s; %s keeps it so",
            *(where, quoted(bound[0]), _flag(NONE), _flag(mark)),
        )


def _separating(marks: dict[str, str], counts: dict[str, int]) -> dict[str, str]:
    """Leaves out the marks that belong to names, as the bar of the rare tag ":|" does."""
    cells = {mark: sum(n for text, n in counts.items() if mark in text) for mark in marks}
    plain = (text for text in counts if not any(mark in text for mark in _USUAL))
    cells[" "] = sum(counts[text] for text in plain if " " in text)
    main = max(marks, key=cells.__getitem__, default="")
    rare = [mark for mark in _USUAL if mark in marks and 3 * cells[mark] <= cells[main]]
    usual = [text for text in counts if not any(mark in text for mark in rare)]
    leads = bool(rare) and splits_well(usual, main)
    tags = {tag for text in counts for tag in split_text(text, main)} if leads else set()
    kept = {mark: where for mark, where in marks.items() if mark != " "}
    for mark in rare if leads else ():
        lists = (split_text(tag, mark) for tag in tags if mark in tag)
        if not any(parts[1:] and not tags.isdisjoint(parts) for parts in lists):
            del kept[mark]
    if len(kept) > 1 and not (leads and main == ","):
        kept.pop(",", None)  # Beside another separator, commas belong to the names.
    return kept


def _survey(cells: Cells) -> tuple[dict[str, str], dict[str, int]]:
    """Where each mark that separates is first seen, and how often the first different cells are."""
    marks: dict[str, str] = {}
    counts: dict[str, int] = {}
    unseen: re.Pattern[str] | None = re.compile(f"[{''.join(_USUAL)} ]")
    for where, cell in cells:
        cell = cell if cell.isascii() else cell.translate(_NARROW)
        if cell in counts:
            counts[cell] += 1
            continue
        if is_new := bool(unseen and unseen.search(cell)):
            marks |= {mark: where for mark in (*_USUAL, " ") if mark not in marks and mark in cell}
            left = "".join(mark for mark in (*_USUAL, " ") if mark not in marks)
            unseen = re.compile(f"[{left}]") if left else None
        if is_new or len(counts) < MOST_REMEMBERED:
            counts[cell] = 1
    return _separating(marks, counts), counts


def separator_by_evidence(path: object, cells: Cells, several: bool | None) -> str:
    """For text where there could be a list, which is split only if it clearly is several tags.

    `several` is what the column's title promises, if anything.
    """
    marks, counts = _survey(cells)
    tried = [*marks, *[" "] * (several is not False and not marks)]
    found = next((mark for mark in tried if splits_well(counts, mark)), NONE)
    left = (text for text in counts if any(mark in text for mark in tried))
    if found == NONE and several and (example := next(left, "")):
        _warn_of_joined(path, example, tried[0])
    return found


def choose_separator(path: object, cells: Cells, several: bool | None, is_alone: bool) -> str:
    """From a whole column, so that "polar bear" alone on a late row stays one tag.

    Spaces separate under a title that promises several tags, or in the only column there is.
    """
    marks, counts = _survey(cells)
    plain = [text for text in counts if not any(mark in text for mark in _USUAL)]
    spaced = [text for text in plain if " " in text]
    marked = sum(counts.values()) - sum(counts[text] for text in plain)
    words_stand_alone = {word for text in spaced for word in text.split()} & set(plain)
    if marks and words_stand_alone and sum(counts[text] for text in spaced) > marked:
        marks = {" ": ""} | marks
    if len(marks) > 1:
        first, second, *_ = marks
        raise UserError(
            f"{marks[second]}: tags are separated by {first!r} and by {second!r}; give "
            f"{_flag(first)} or {_flag(second)}, or {_flag(first + second)} for both"
        )
    if marks:
        if (mark := next(iter(marks))) == "," and several is False:
            _warn_of_split_names(path, counts, mark, promised=True)
        return mark
    if not spaced or (several is False and not spaced[0].replace(" ", "").isdecimal()):
        return NONE
    if several is None and not is_alone and not _combines_words(counts):
        return NONE
    _warn_of_split_names(path, counts, " ", promised=bool(several))
    return " "
