"""The kernel head past its exact limit, on synthetic features: `python -m benchmarks.heads`."""

import resource
import sys
import time
from collections.abc import Sequence

import numpy as np
import scipy.sparse
from absl import flags

from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.process import load_tensorflow

load_tensorflow()
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.kernel import Kernel
from polytag.support.vector_cache import scratch_array
from polytag.tagger.evaluate.measurement import Scored, measure
from polytag.tagger.evaluate.out_of_fold import as_scores

_TAGS, _ROWS = 3, 8192


def synthetic(images: int, classes: int, width: int) -> Examples:
    """A feature is the sum of its tags' directions, and noise. The tags have a long tail."""
    random = np.random.default_rng(0)
    chances = 1 / np.arange(10, classes + 10)
    tags = random.choice(classes, (images, _TAGS), p=chances / chances.sum())
    cells = np.arange(images).repeat(_TAGS), tags.ravel()
    listed = scipy.sparse.csr_matrix((np.ones(tags.size, "f"), cells), (images, classes)).sign()
    directions = random.standard_normal((classes, width), np.float32)
    features = scratch_array(images, width, np.float32)
    for start in range(0, images, _ROWS):
        signal = listed[start : start + _ROWS] @ directions
        features[start : start + _ROWS] = signal + 6 * random.standard_normal(signal.shape, "f")
    groups = random.integers(0, 2**63, images, np.uint64)
    return Examples(features, Labels(listed, np.zeros(images, "f"), groups), np.arange(images))


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.integer("images", 1_000_000, "Rows of features.", low=1000)
    add.integer("classes", 1000, "Classes.", low=2)
    add.integer("width", 768, "The feature's width; 768 is DINOv2-small's.", low=2)
    cli.parse(values, argv, __doc__)
    examples, rows = (
        synthetic(values.images, values.classes, values.width),
        np.arange(values.images),
    )
    start = time.perf_counter()
    fit = Kernel(values.classes).fit(examples)
    fitted = time.perf_counter()
    for at in range(0, len(rows), _ROWS):
        fit.out_of_fold(rows[at : at + _ROWS])
    scored = time.perf_counter()
    logits, labels = fit.out_of_fold(rows[:500]), examples.labels.dense(rows[:500])
    found = measure([Scored(as_scores(logits, False), logits, labels)]).metrics()["mAP"]
    print(
        f"{values.images:,} x {values.classes:,}: {fitted - start:.0f} s to fit, "
        f"{scored - fitted:.0f} s to score every image out of fold, peak memory "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB; mAP {found:.3f} on 500"
    )


if __name__ == "__main__":
    sys.exit(cli.run(main))
