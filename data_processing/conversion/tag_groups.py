"""Groups of tags of which each image has exactly one, and what they say of its other labels."""

import csv
from collections.abc import Collection, Iterable, Sequence

from polytag.data_processing.conversion.catalog import Item, Labels
from polytag.data_processing.readers.class_lists import ClassList, ancestors, canonical
from polytag.data_processing.records.labels import POSITIVE_FROM, UNKNOWN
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


def disjoint(groups: Groups, stated: Collection[str], classes: ClassList) -> Groups:
    """Leaves out the columns that conflict. A `stated` group may lie in another, or hold one."""
    found: Groups = {}
    for title in sorted(groups, key=lambda each: -len(groups[each])):
        larger = (found[each] for each in found if each in stated or title in stated)
        is_within = any(set(groups[title]) <= set(other) for other in larger)
        if len(groups[title]) > 1 and not is_within:
            found[title] = groups[title]
    kept = {}
    for title in filter(found.__contains__, groups):
        counting = (each for each in found if each in stated or title not in stated)
        rivals = {each: found[each] for each in counting if each != title}
        if not (cause := _conflict(found[title], rivals, classes)):
            kept[title] = found[title]
        elif title in stated:
            raise UserError(f"{title} cannot be a group, since {cause}")
        else:
            log.info("%s is not taken as a group of tags, since %s", title, cause)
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
    rows: Iterable[tuple[Item, Labels, Groups]], stated: Collection[str], names: Sequence[str]
) -> Iterable[tuple[str, tuple[int, list[str]]]]:
    """Returns each broken group with the number of such images, and the causes for the first.

    An image breaks a group with several of its tags, and a `stated` one also with none.
    """
    found: dict[str, tuple[int, list[str]]] = {}
    for item, labels, groups in progress(rows, desc="checking groups", miniters=100):
        for title, members in groups.items():
            own = positives_in(members, labels)
            is_known = title in stated and all(labels.get(m, item.unlisted) >= 0 for m in members)
            if len(own) > 1 or (is_known and not own):
                count, causes = found.get(title, (0, []))
                has = " and ".join(quoted(names[index]) for index in own[:5]) or "no tag"
                cause = f"{item.where}: {quoted(item.name, 200)} has {has} of {title}"
                found[title] = count + 1, [*causes, cause][:_ROWS_NAMED]
    return found.items()


def warn_of_breaks(title: str, count: int, causes: Sequence[str]) -> None:
    for cause in causes:
        log.warning("%s", cause)
    log.warning(
        "%d images break %s. One with several of its tags keeps them, and for one with none they "
        "are unknown; --corrections settles both",
        *(count, title),
    )
