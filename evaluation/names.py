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
ABOUT_MAP = ("mAP_low", "mAP_high", "mAP_classes")
_HEADLINES = ("loss", "mAP", "CF1@5", "top1", "top5", "accuracy")


def shown(metrics: dict[str, float], name: str) -> str:
    """A metric's name and value; mAP with its interval and the number of tags that it covers."""
    text = f"{name} {metrics[name]:.4f}"
    if f"{name}_low" not in metrics or f"{name}_high" not in metrics:
        return text
    tags = f", over {metrics[f'{name}_classes']:.0f} tags" if f"{name}_classes" in metrics else ""
    return f"{text} (95 %: {metrics[f'{name}_low']:.4f} to {metrics[f'{name}_high']:.4f}{tags})"


def headline(metrics: dict[str, float]) -> str:
    chosen = (name for name in metrics if name.rpartition("/")[2] in _HEADLINES)
    return ", ".join(shown(metrics, name) for name in chosen)


def main_metric(metrics: dict[str, float]) -> str:
    """The one to judge a model by, if the user names none."""
    return "mAP" if "mAP" in metrics else "loss"
