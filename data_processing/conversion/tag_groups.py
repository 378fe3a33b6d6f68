"""Groups of tags of which each image has exactly one, and what they say of its other labels."""

import csv
from collections.abc import Iterable, Mapping, Sequence

from polytag.data_processing.conversion.catalog import Item, Labels
from polytag.data_processing.readers.class_lists import ClassList, ancestors, canonical
from polytag.data_processing.records.examples import POSITIVE_FROM, UNKNOWN
from polytag.support.console import log, progress
from polytag.support.errors import UsageError, UserError, quoted

Groups = dict[str, list[int]]  # By what messages call them.
NO_COLUMNS = "none"  # As a value of `--one_of`, it keeps columns from making groups.
_ROWS_NAMED = 20


def stated_tags(text: str) -> list[str]:
    """Takes a value of `--one_of`, in which a name with a comma stands in double quotes."""
    (cells,) = csv.reader([" ".join(text.splitlines())], skipinitialspace=True)
    if len(tags := list(dict.fromkeys(filter(None, map(canonical, cells))))) < 2:
        raise UsageError(f"--one_of={text}: give two tags or more, with commas between them")
    return tags


def _conflict(members: list[int], others: Groups, classes: ClassList) -> str:
    for index in members:
        if above := set(ancestors(classes.parents, index)).intersection(members):
            return f"{quoted(classes.names[index])} implies {quoted(classes.names[min(above)])}"
    for title, other in others.items():
        if both := set(members).intersection(other):
            return f"{quoted(classes.names[min(both)])} is also in {title}"
    return ""


def disjoint(stated: Groups, columns: Groups, classes: ClassList) -> Groups:
    """A group within another gives way to it. A column with any other conflict is no group."""
    every = {title: sorted(set(m)) for title, m in (stated | columns).items() if len(set(m)) > 1}
    found: Groups = {}
    for title in sorted(every, key=lambda each: -len(every[each])):
        if not any(set(every[title]) <= set(other) for other in found.values()):
            found[title] = every[title]
    kept = {}
    for title, members in every.items():
        counting = found.keys() & stated if title in stated else found
        rivals = {each: found[each] for each in counting if each != title}
        if not (cause := _conflict(members, rivals, classes)) and title in found:
            kept[title] = members
        elif title in found and title in stated:
            raise UserError(f"{title} cannot be a group, since {cause}")
        elif title in found:
            log.warning("%s is not taken as a group of tags, since %s", title, cause)
    return kept


def positives_in(members: Sequence[int], labels: Labels) -> list[int]:
    return [index for index in members if labels.get(index, 0) >= POSITIVE_FROM]


def settled(labels: Labels, unlisted: float, groups: Iterable[Sequence[int]]) -> Labels:
    """A group's tag rules out the rest. Without one, those that are not ruled out are unknown."""
    labels = dict(labels)
    for members in groups:
        if positives_in(members, labels):
            labels |= {index: 0.0 for index in members if labels.get(index, unlisted) == UNKNOWN}
        else:
            is_open = [index for index in members if labels.get(index, UNKNOWN) == UNKNOWN]
            ruled_out = all(labels.get(index) == 0 for index in members)
            labels |= dict.fromkeys(members if ruled_out else is_open, UNKNOWN)
    return labels


def breaking_rows(
    groups: Groups, needs_one: Iterable[str], items: Iterable[Item], names: Sequence[str]
) -> Mapping[str, tuple[int, list[str]]]:
    """Returns for each broken group the number of such images, and the causes for the first.

    An image breaks a group with several of its tags, and one of `needs_one` with none.
    """
    found: dict[str, tuple[int, list[str]]] = {}
    strict = set(needs_one)
    shown = progress(items, desc="checking groups", miniters=100)
    for item, (title, members) in ((item, group) for item in shown for group in groups.items()):
        own = positives_in(members, item.labels)
        is_known = title in strict and all(item.labels.get(m, item.unlisted) >= 0 for m in members)
        if len(own) > 1 or (is_known and not own):
            count, causes = found.get(title, (0, []))
            has = " and ".join(quoted(names[index]) for index in own[:5]) or "no tag"
            cause = f"{item.where}: {quoted(item.name, 200)} has {has} of {title}"
            found[title] = count + 1, [*causes, cause][:_ROWS_NAMED]
    return found


def warn_of_breaks(title: str, count: int, causes: Sequence[str]) -> None:
    for cause in causes:
        log.warning("%s", cause)
    log.warning(
        "%d images break %s. One with several of its tags keeps them, and for one with none they "
        "are unknown; --corrections settles both",
        *(count, title),
    )
