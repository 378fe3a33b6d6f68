"""Label Studio's JSON export. Each control of the labelling page is a column."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from polytag.data_processing.readers.base import FormatProbe
from polytag.data_processing.readers.headers import looks_like_image
from polytag.data_processing.readers.json_files import items
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.readers.tables.json_rows import listed, values
from polytag.data_processing.readers.tables.table import Row, Table, as_text
from polytag.support.console import progress
from polytag.support.errors import UserError


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _answers(task: dict[str, Any]) -> dict[str, dict[str, list[Any]]]:
    """Returns each annotator's tags by control. Predictions are no annotations."""
    done = _objects(task.get("annotations") or task.get("completions"))
    done = [each for each in done if not (each.get("was_cancelled") or each.get("skipped"))]
    found: dict[str, dict[str, list[Any]]] = {}
    for annotation in [each for each in done if each.get("ground_truth")] or done:
        who = as_text(annotation.get("completed_by")) or "unnamed"
        answers = found.setdefault(who, collections.defaultdict(list))
        for result in _objects(annotation.get("result")):
            value = result["value"] if isinstance(result.get("value"), dict) else {}
            for key, tags in value.items():
                control = as_text(result.get("from_name") or key)
                if key == "taxonomy":
                    answers[control].append({key: tags})
                elif key == "choices" or key.endswith("labels"):
                    answers[control] += tags if isinstance(tags, list) else [tags]
    return found


class LabelStudioReader(TableReader):
    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        if not (probe.is_json and re.search(r'"(annotations|completions)"\s*:\s*\[', probe.start)):
            return False
        if probe.outline.kind == "object":
            return probe.outline.keys.get("data") == "object"
        first = next(items(probe.file, "item"), None)
        return isinstance(first, dict) and isinstance(first.get("data"), dict)

    def _tasks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        is_one = self.probe.outline.kind == "object"
        for where, task in values(self.text()) if is_one else listed(self.text())():
            if not (isinstance(task, dict) and isinstance(task.get("data"), dict)):
                raise UserError(f"{where}: a task of Label Studio has `data`, and this has none")
            yield where, task

    def open(self) -> Table:
        fields: dict[str, bool] = {}  # Of the tasks' data, and whether they name pictures.
        controls: dict[str, bool] = {}  # And whether all their answers are yes or no.
        says = self.options.cell_values.value
        for _, task in progress(self._tasks(), desc="looking at the tasks", unit="task"):
            for key, value in task["data"].items():
                fields.setdefault(key, looks_like_image(as_text(value)))
            for control, tags in (
                pair for each in _answers(task).values() for pair in each.items()
            ):
                is_flag = (
                    len(tags) == 1 and str(tags[0]).isalpha() and says(str(tags[0])) is not None
                )
                controls[control] = controls.get(control, True) and is_flag

        def rows() -> Iterator[Row]:
            """They are as in its CSV export: one for each annotator, or one without any."""
            for where, task in self._tasks():
                for who, answers in (_answers(task) or {"": {}}).items():
                    found = [answers.get(control, []) for control in controls]
                    pairs = zip(found, controls.values(), strict=True)
                    cells = [next(iter(tags), "") if flag else tags for tags, flag in pairs]
                    yield (
                        where,
                        [*map(task["data"].get, fields), *cells, *[[]] * (not controls), who],
                    )

        header = [*fields, *(controls or ["labels"]), "completed_by"]
        table = Table(self.path, header, rows, typed=True)
        table.image_column = next((at for at, names in enumerate(fields.values()) if names), None)
        table.label_columns = list(range(len(fields), len(header) - 1))
        return table
