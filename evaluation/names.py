"""The names of the metrics, importable without NumPy for checking flags."""

TOP_K = (1, 5, 10)
_POOLED = ("CP", "CR", "CF1", "OP", "OR", "OF1")
METRIC_NAMES = (
    "mAP",
    "loss",
    *_POOLED,
    *(f"{name}@5" for name in _POOLED),
    *(f"I{name}@{k}" for k in (5, 10) for name in ("P", "R", "F1")),
    "top1",
    "top5",
)
_HEADLINES = ("loss", "mAP", "CF1@5", "top1", "top5", "accuracy")


def headline(metrics: dict[str, float]) -> str:
    chosen = {k: v for k, v in metrics.items() if k.rpartition("/")[2] in _HEADLINES}
    return ", ".join(f"{name} {value:.4f}" for name, value in chosen.items())


def main_metric(metrics: dict[str, float]) -> str:
    """The one to judge a model by, if the user names none."""
    return "mAP" if "mAP" in metrics else "loss"
