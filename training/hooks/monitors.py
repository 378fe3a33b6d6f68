"""What a run shows while it trains: progress and a profile."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from polytag.evaluation.names import headline
from polytag.support.console import log, progress
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.run import Results, Run

WARM_UP_STEPS = 5


def log_folder(run: Run) -> Path:
    return Path(run.config.log_dir or run.folder.path / "logs")


class Progress(Hook):
    def begin(self, run: Run) -> None:
        batch = run.config.batch_size
        self._bar = progress(
            total=run.config.max_iter * batch,
            initial=run.step * batch,
            smoothing=0.1,
            bar_format="{desc} |{bar}| {rate_noinv_fmt}, {remaining} left{postfix}",
        )

    def after_step(self, run: Run, result: StepResult) -> None:
        self._bar.set_description_str(f"step {result.step}/{run.config.max_iter}", refresh=False)
        self._bar.set_postfix_str(f"loss {result.scalars['loss']:.4g}", refresh=False)
        self._bar.update(run.config.batch_size)

    def after_validation(self, run: Run, metrics: Results) -> None:
        for name, found in metrics.items():
            log.info("step %d, %s: %s", run.step, name, headline(found))

    def after_epoch(self, run: Run, entry: dict[str, Any]) -> None:
        line = "epoch {epoch} (step {step}): loss {loss:.4f}, rate {learning_rate:.3g}"
        log.info("%s", line.format_map(entry))

    def end(self, run: Run) -> None:
        self._bar.close()


class Profiler(Hook):
    """`--profile_steps`: N steps once the run is warm, or the steps FIRST to LAST."""

    def begin(self, run: Run) -> None:
        self._steps, self._tracing = range(0), False
        if len(asked := run.config.profile_steps) == 1:
            first = max(run.step, min(run.step + WARM_UP_STEPS, run.config.max_iter - asked[0])) + 1
            self._steps = range(first, first + asked[0])
        elif asked:
            self._steps = range(asked[0], asked[1] + 1)
        self._switch(run, run.step + 1 in self._steps)

    def _switch(self, run: Run, wanted: bool) -> None:
        if wanted and not self._tracing:
            tf.profiler.experimental.start(str(log_folder(run)))
        elif self._tracing and not wanted:
            tf.profiler.experimental.stop()
            log.info("wrote a profile under %s", log_folder(run) / "plugins" / "profile")
        self._tracing = wanted

    def after_step(self, run: Run, result: StepResult) -> None:
        self._switch(run, run.step + 1 in self._steps)

    def end(self, run: Run) -> None:
        self._switch(run, False)
