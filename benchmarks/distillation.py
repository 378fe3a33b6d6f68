"""Distils a default fit, exports the student, and fine-tunes the same network on the labels alone.

  python -m benchmarks.distillation --data FOLDER --scratch FOLDER [--sets leaves] [--steps ...]

The sets are those of `benchmarks.domains`. Finished steps are kept in --scratch, and not repeated.
`few` fits the teacher's backbone to 500 labels, and distils that without and with the other photos,
unlabelled. Their features are in the cache by then.
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import polytag
from polytag.benchmarks.commands import run_command, write_rows
from polytag.benchmarks.domains import Domain, figures_of, print_table, tuned_by_timm
from polytag.benchmarks.harness import ROOT, Contender, run_once
from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.errors import UsageError

_NETWORK, _BATCH = "mobilenetv3_large_100.ra_in1k", 32
_FEW, _ROUNDS = 500, 3
_STEPS = "student,exports,labels,timm,few"
_EXPORTS: dict[str, dict[str, object]] = {
    "ONNX": {"format": "onnx"},
    "ONNX, int8": {"format": "onnx", "quantize": True},
    "LiteRT, int8": {"format": "litert", "quantize": True},
    "LiteRT, all integers": {"format": "litert", "quantize": True, "full_integer": True},
}
Found = dict[str, Any]


@dataclass
class Trial:
    domain: Domain
    scratch: Path
    minutes: float
    peers: str

    def __post_init__(self) -> None:
        self.results: dict[str, Found] = {}

    def _once(self, name: str, run: Callable[[Path], Found]) -> Path:
        """Returns the folder that `run` has written its model to."""
        folder = self.scratch / name.replace(",", "").replace(" ", "-")
        if not (kept := folder.with_suffix(".json")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            kept.write_text(json.dumps(run(folder)))
        self.results[name] = json.loads(kept.read_text())
        return folder

    def _tested(self, model: Path, rounds: int = 1) -> Found:
        (photos, labels), tagger, seconds = self.domain.labelled("test"), polytag.load(model), []
        for _ in range(rounds):
            start, scores = time.perf_counter(), tagger.scores(photos)
            seconds.append(time.perf_counter() - start)
        scores = scores[:, [tagger.classes.index(name) for name in self.domain.classes]]
        speed = {"images/s": round(len(photos) / statistics.median(seconds))}
        return figures_of(labels, scores) | {"estimate": (tagger.estimate or {}).get("mAP")} | speed

    def _photos(self, labels: Path | None = None) -> dict[str, Path]:
        folder = self.domain.folder
        given = {"images": folder / "images", "classes": folder / "classes.txt"}
        return given | {"labels": labels or self.domain.annotations("train")}

    def _teacher(self, name: str = "teacher", labels: Path | None = None, **more: object) -> Path:
        def run(folder: Path) -> Found:
            seconds = run_command("fit", **self._photos(labels), model_dir=folder, **more)
            return self._tested(folder) | {"minutes": seconds / 60}

        return self._once(name, run)

    def _student(self, name: str, teacher: Path, **more: object) -> Path:
        def run(folder: Path) -> Found:
            given = {"model_dir": teacher, "output": folder, "minutes": self.minutes}
            seconds = run_command("distill", **given, **more)
            steps = json.loads((folder / "distillation.json").read_text())["steps"]
            return self._tested(folder) | {"minutes": seconds / 60, "steps": steps}

        return self._once(name, run)

    def student(self) -> Path:
        return self._student(f"student, {self.minutes:g} min", self._teacher())

    def exports(self) -> None:
        student = self.student()
        for name, settings in _EXPORTS.items():

            def run(folder: Path, settings: dict[str, object] = settings) -> Found:
                run_command("export", model_dir=student, output=folder, **settings)
                size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
                return self._tested(folder, _ROUNDS) | {"MB": size / 1e6}

            self._once(name, run)

    def labels(self) -> None:
        """A short run times the steps first. As for timm, only the steps count as its time."""
        recipe = {"recipe": "finetune", "pretrain_ckpt": f"timm/{_NETWORK}", "batch_size": _BATCH}

        def run(folder: Path) -> Found:
            run_command("convert", **self._photos(), output=(records := folder / "data/train"))
            timed = Contender(
                "ours", "train", recipe | {"records": records, "steps": 20, "exemplars": False}
            )
            steps = round(60 * self.minutes * run_once(timed)[0] / _BATCH)
            given = {"data_dir": records.parent, "model_dir": folder / "model", "max_iter": steps}
            seconds = run_command("train", **given, **recipe)
            return self._tested(folder / "model") | {"minutes": seconds / 60, "steps": steps}

        self._once(f"labels alone, {self.minutes:g} min", run)

    def timm(self) -> None:
        def run(folder: Path) -> Found:
            return tuned_by_timm(self.domain, f"{_NETWORK}@224", folder, self.minutes, self.peers)

        self._once(f"timm, {self.minutes:g} min", run)

    def few(self) -> None:
        (photos, labels), classes = self.domain.labelled("train"), np.array(self.domain.classes)
        chosen, others = np.split(np.random.default_rng(0).permutation(len(photos)), [_FEW])
        rows = [[Path(photos[at]).name, "|".join(classes[labels[at] > 0])] for at in chosen]
        table = write_rows(self.scratch / "few.csv", [["image", "tags"], *rows])
        (listing := self.scratch / "others.txt").write_text("\n".join(photos[at] for at in others))
        choice = json.loads((self._teacher() / "fit.json").read_text())["choice"]
        same = {name: choice[name] for name in ("image_size", "precision")}
        teacher = self._teacher(
            f"teacher of {_FEW}", table, pretrain_ckpt=choice["source"], minutes=1, **same
        )
        self._student(f"its student, {self.minutes:g} min", teacher)
        self._student(f"with the rest unlabelled, {self.minutes:g} min", teacher, images=listing)


def main(argv: Sequence[str]) -> None:
    define = Definer(values := flags.FlagValues())
    define.text("data", "The folder that holds the sets.")
    define.text("scratch", "A folder for the models and results.")
    define.text("sets", "The sets to distil on.", "corel5k,leaves,fashion")
    define.text("steps", "The steps to run on each.", _STEPS)
    define.text("peers", "The Python that has timm.", str(ROOT / ".venv-peers/bin/python"))
    define.integer("minutes", 20, "The time of each student and each fine-tuning.", low=1)
    cli.parse(values, argv, __doc__)
    if not (values.data and values.scratch):
        raise UsageError("give --data and --scratch")
    if not set(steps := values.steps.split(",")) <= set(_STEPS.split(",")):
        raise UsageError(f"--steps takes any of {_STEPS}")
    results: dict[tuple[str, str], Found] = {}
    for name in values.sets.split(","):
        (scratch := Path(values.scratch).absolute() / name).mkdir(parents=True, exist_ok=True)
        trial = Trial(
            Domain(Path(values.data).absolute() / name), scratch, values.minutes, values.peers
        )
        for step in steps:
            getattr(trial, step)()
        results |= {(name, by): found for by, found in trial.results.items()}
    print_table(results)


if __name__ == "__main__":
    sys.exit(cli.run(main))
