"""How often the paired interval covers the true difference: `python -m benchmarks.intervals`."""

from typing import NamedTuple

import numpy as np
from scipy import special

from polytag.evaluation.comparison import compare
from polytag.evaluation.table import ScoreTable

_TRIALS = 1000


class Population(NamedTuple):
    """A score is noise, plus a step for a positive. Tags go together, and some images are hard."""

    images: int
    shares: tuple[float, ...]  # Of the images that have each tag.
    gap: float  # By which the first model's step is the larger.
    step: float = 2.0
    shared_noise: float = 0.8  # The correlation between the two models'.

    def draw(self, random: np.random.RandomState) -> list[ScoreTable]:
        shape, shared = (self.images, len(self.shares)), self.shared_noise
        hidden = 0.5 * random.randn(self.images, 1) + 0.75**0.5 * random.randn(*shape)
        labels = np.float32(hidden < special.ndtri(self.shares))
        signal, noise = labels * (1 + 0.3 * random.randn(self.images, 1)), random.randn(*shape)
        other = shared * noise + (1 - shared**2) ** 0.5 * random.randn(*shape)
        both = (self.step + self.gap) * signal + noise, self.step * signal + other
        tables = [ScoreTable(len(self.shares)) for _ in both]
        for table, scores in zip(tables, both, strict=True):
            table.add(scores.astype(np.float32), np.asarray(labels))
        return tables


def coverage(population: Population, trials: int) -> tuple[float, float]:
    """Overall, and for the tags that have five positives.

    AP depends on the size of a test set, so the truth is the mean difference at this size. It comes
    from other draws than the trials.
    """
    random, names = np.random.RandomState(0), [str(at) for at in range(len(population.shares))]
    precisions = np.array(
        [
            [[c.average_precision() for c in table.by_class()] for table in population.draw(random)]
            for _ in range(4 * trials)
        ]
    )
    differences = precisions[:, 0] - precisions[:, 1]
    truth, by_tag = np.nanmean(differences, 1).mean(), np.nanmean(differences, 0)
    overall, tags = [], []
    for _ in range(trials):
        first, second = population.draw(random)
        found = compare(first, second, names)
        overall.append(found.overall.low <= truth <= found.overall.high)
        judged = ((int(name), d) for name, (count, d) in found.by_tag.items() if count >= 5)
        tags += [d.low <= by_tag[at] <= d.high for at, d in judged]
    return float(np.mean(overall)), float(np.mean(tags))


def _long_tail(tags: int, first: float) -> tuple[float, ...]:
    return tuple(first / rank for rank in range(1, tags + 1))


def main() -> None:
    print("| Photos | Tags | Models | Overall | By tag |\n|---|---|---|---|---|")
    for words, population in (
        ("One is better", Population(50, (0.3,) * 3, 0.5)),
        ("One is better", Population(200, (0.2,), 0.5, shared_noise=0.5)),
        ("Equally good", Population(200, _long_tail(20, 0.3), 0.0)),
        ("One is better", Population(500, _long_tail(100, 0.25), 0.3)),
        ("One is far better", Population(100, _long_tail(50, 0.25), 1.0, 1.0, 0.3)),
        ("Nearly the same", Population(500, _long_tail(40, 0.25), 0.05, 3.0, 0.99)),
        ("One is better", Population(2000, (0.1,) * 5, 0.2)),
    ):
        overall, by_tag = (f"{100 * share:.1f} %" for share in coverage(population, _TRIALS))
        sizes = f"{population.images:,} | {len(population.shares)}"
        print(f"| {sizes} | {words} | {overall} | {by_tag} |", flush=True)


if __name__ == "__main__":
    main()
