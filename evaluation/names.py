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
