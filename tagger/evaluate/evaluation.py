"""Measures one subject on a split, or two against each other."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import warn_of_other_ranges
from polytag.evaluation.comparison import compare
from polytag.evaluation.figures import FIT, THRESHOLDS, Figures, chosen_on
from polytag.evaluation.matching import Matched, by_name
from polytag.evaluation.metrics import Evaluator
from polytag.evaluation.table import ScoreTable
from polytag.evaluation.thresholds import cross_fitted, folds_of
from polytag.support.console import log
from polytag.support.errors import DivergedError, UserError, quoted
from polytag.tagger.evaluate.subject import Scored, Subject

Result = dict[str, Any]


@dataclass
class Trial:
    name: str
    split: Split

    def _trained_on(self, subject: Subject) -> int | None:
        """Warns of those images, and returns their number. Of a large set that is an estimate."""
        if (seen := subject.seen) is None:
            log.info("%s does not say which images it trained on", subject.path)
            return None
        if not len(both := np.flatnonzero(seen.among(self.split.fingerprints()))):
            return 0
        count = min(len(self.split), round(len(both) * seen.count / len(seen.kept)))
        log.warning(
            "%s trained on %s%d of the %d images of %s, such as %s, so its figures are too good",
            *(subject.path, "" if seen.is_whole else "about ", count, len(self.split), self.name),
            quoted(next(self.split.read(both[:1])).name),
        )
        return count

    def _figures(self, subject: Subject, batches: Iterable[Scored]) -> Figures:
        evaluator, losses = Evaluator(len(subject.classes.names)), []
        for batch in batches:
            if not np.isfinite(batch.keys).all():
                raise DivergedError(f"the outputs of {subject.path} are not finite")
            evaluator.add(batch.scores, batch.labels, batch.keys)
            losses += [] if batch.loss is None else [batch.loss]
        choices = {FIT: subject.seen.sample} if subject.seen else {}
        chosen = chosen_on({**subject.choices, **choices}, self.name, self.split)
        found = Figures(evaluator.result(subject.thresholds), chosen)
        found.metrics |= {"loss": sum(losses) / len(self.split)} if losses else {}
        if THRESHOLDS in chosen and subject.thresholds is not None:
            found.metrics |= cross_fitted(evaluator.table, folds_of(self.split), subject.target)
        return found

    def _result(
        self, subject: Subject, matched: Matched, batches: Iterable[Scored], title: str
    ) -> Result:
        warn_of_other_ranges(subject.pixel_range, {self.name: self.split})
        trained_on, figures = self._trained_on(subject), self._figures(subject, batches)
        print(*figures.lines(title), sep="\n")
        if subject.target and subject.thresholds is not None:
            precision, recall = figures.metrics["OP@tuned"], figures.metrics["OR@tuned"]
            print(
                f"{title}: pooled precision {precision:.4f} and recall {recall:.4f} at thresholds "
                f"for {subject.target}{figures.mark('OP@tuned')}"
            )
        return figures.content() | {
            "data": self.split.content(),
            "only_in_model": matched.only_in_model,
            "only_in_labels": matched.only_in_labels,
            "trained_on_images": trained_on,
        }

    def measure(self, subject: Subject) -> Result:
        """Prints the figures, and returns them."""
        (matched := by_name(subject.classes, self.split)).warn()
        return self._result(subject, matched, subject.score(self.split, matched.places), self.name)

    def _named_like(self, subject: Subject) -> Split:
        """Bare indices mean the first model's classes, and the other is matched with those."""
        classes = subject.classes
        if self.split.manifest.named or not classes.named:
            return self.split
        by_name(classes, self.split)
        names = self.split.manifest.classes if classes.renumbered else classes.names
        listed = dataclasses.replace(
            self.split.manifest, classes=names[: self.split.class_num], named=True
        )
        return dataclasses.replace(self.split, manifest=listed)

    def compare(self, first: Subject, second: Subject) -> Result:
        """Prints the figures of both and their difference, and returns them."""
        split, subjects = self._named_like(first), (first, second)
        sides = [by_name(subject.classes, split) for subject in subjects]
        shared = np.flatnonzero((sides[0].places >= 0) & (sides[1].places >= 0))
        if not np.array(split.manifest.positives)[shared].any():
            raise UserError(f"no image of {self.name} has a tag that both models have")
        tables, results = [ScoreTable(len(shared)) for _ in subjects], []
        for subject, matched, table in zip(subjects, sides, tables, strict=True):
            matched.warn(subject.path)
            batches = subject.score(self.split, matched.places)
            kept = _copied(batches, table, matched.places[shared])
            results.append(self._result(subject, matched, kept, f"{self.name}, {subject.path}"))
        found = compare(tables[0], tables[1], [split.manifest.classes[at] for at in shared])
        print(*found.lines(first.path, second.path), sep="\n")
        for subject, result in zip(subjects, results, strict=True):
            if result["trained_on_images"]:
                print(f"this favours {subject.path}, which trained on some of these images")
            elif chosen := Figures({}, result["chosen_here"]).in_sample("mAP"):
                print(f"this favours {subject.path}, for which these images chose {chosen}")
        about = {"model": second.path, "verdict": found.verdict(first.path, second.path)}
        return results[0] | found.content() | {"against": about | results[1] | second.origin}


def _copied(batches: Iterable[Scored], table: ScoreTable, columns: np.ndarray) -> Iterator[Scored]:
    for batch in batches:
        table.add(batch.scores[:, columns], batch.labels[:, columns])
        yield batch
