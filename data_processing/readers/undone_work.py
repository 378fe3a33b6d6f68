"""Keeps pictures that nobody has labelled from becoming negatives for every tag."""

from dataclasses import dataclass
from pathlib import Path

from polytag.data_processing.readers.columns.cell_values import CellValues
from polytag.support.console import log
from polytag.support.errors import UserError

# So many empty pictures in a row are no accident: a tenth of the file, within these bounds.
_SHORTEST_RUN, _LONGEST_RUN = 5, 25


@dataclass
class UndoneTasks:
    """For a file that tells which of its tasks nobody has done."""

    stated: CellValues
    count: int = 0
    example: str = ""

    def leaves_out(self, where: str) -> bool:
        """Counts such a task, and says whether to leave it out."""
        self.count, self.example = self.count + 1, self.example or where
        return not self.stated.missing_means_none(usually=False)

    def finish(self) -> None:
        if self.count and "missing" not in self.stated.labels:
            log.warning(
                "%d tasks, such as %s, have no annotation and are left out. If they have no tags, "
                "give --cell_values=missing=no; missing=unknown keeps it so",
                *(self.count, self.example),
            )


@dataclass
class EmptyPictures:
    """For a file in which a picture without tags and an undone one look the same."""

    path: Path
    stated: CellValues
    pictures: int = 0
    empty: int = 0
    run: int = 0  # The empty ones since the last that has a label.
    longest_run: int = 0
    example: str = ""

    def leaves_out(self, is_empty: bool, where: str) -> bool:
        """Takes each picture in the file's order, and says whether to leave it out."""
        self.pictures, self.empty = self.pictures + 1, self.empty + is_empty
        self.run = self.run + 1 if is_empty else 0
        self.longest_run = max(self.longest_run, self.run)
        self.example = self.example or (where if is_empty else "")
        return is_empty and not self.stated.missing_means_none(usually=True)

    def _looks_unfinished(self) -> bool:
        many = min(self.pictures / 10, _LONGEST_RUN)
        has_run = self.run >= max(2, many) or self.longest_run >= max(_SHORTEST_RUN, many)
        return has_run or 2 * self.empty >= max(self.pictures, 4)

    def finish(self) -> list[str]:
        """Returns lines for the summary. Raises UserError if the job looks unfinished."""
        counted = f"{self.empty:,} of {self.pictures:,} pictures have no annotation"
        if not self.empty or "missing" in self.stated.labels:
            is_kept = self.stated.missing_means_none(usually=True)
            fate = "taken as without tags" if is_kept else "left out"
            return [f"{counted}, and are {fate}"] * bool(self.empty)
        if self._looks_unfinished():
            raise UserError(
                f"{self.path} looks like an unfinished job: {counted}, such as {self.example}. "
                "--cell_values=missing=unknown leaves them out, and --cell_values=missing=no takes "
                "them as without tags"
            )
        if 10 * self.empty < self.pictures:
            return [f"{counted}, and so no tags (--cell_values=missing=unknown leaves them out)"]
        log.warning(
            "%s, such as %s, and are taken as without tags. If nobody has looked at them, give "
            "--cell_values=missing=unknown; missing=no keeps it so",
            *(counted, self.example),
        )
        return []
