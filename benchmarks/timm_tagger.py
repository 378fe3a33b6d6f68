"""Fine-tunes a timm model for so many minutes, and scores test photos. It needs only timm.

  python timm_tagger.py TASK.npz RESULT.npz MODEL@SIZE MINUTES

The rate warms up and decays by the clock, so the schedule ends with the time whatever the speed.
It computes in bfloat16 where that is faster, and finding that out is not counted.
"""

import math
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

_BATCH, _WARM_UP, _HEAD_RATE = 16, 0.05, 2e-3
_CONVOLUTIONAL_RATE, _MOBILE_RATE, _TRANSFORMER_RATE = 1e-3, 1e-4, 2e-5


def _model(name: str, size: int, labels: np.ndarray) -> tuple[Any, Any]:
    """Returns it with its optimizer. The head starts at each tag's log-odds."""
    is_transformer, is_mobile = name.startswith("vit"), name.startswith("mobilenet")
    # The maximum lets a small spot decide a tag, which the mean alone would water down.
    options = {"img_size": size} if is_transformer else {"global_pool": "catavgmax"}
    if is_mobile:  # A pretrained layer follows its mean.
        options = {}
    model = timm.create_model(name, pretrained=True, num_classes=labels.shape[1], **options)
    head, prior = model.get_classifier(), (labels.sum(0) + 1) / (len(labels) + 2)
    head.bias.data = torch.tensor(np.log(prior / (1 - prior)), dtype=torch.float32)
    if is_mobile:  # Its random start is large for few tags.
        head.weight.data.zero_()
    own = set(head.parameters())
    rate = _TRANSFORMER_RATE if is_transformer else _CONVOLUTIONAL_RATE
    rate = _MOBILE_RATE if is_mobile else rate
    groups = [
        {"params": [each for each in model.parameters() if each not in own], "peak": rate},
        {"params": list(head.parameters()), "peak": _HEAD_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    return model.to(memory_format=torch.channels_last), optimizer


def _gains_from_bfloat16(model: Any, side: int) -> bool:
    pixels = torch.randn(2, 3, side, side).contiguous(memory_format=torch.channels_last)
    seconds = {}
    for rounds in (False, True) * 2:  # The first of each warms up.
        start = time.monotonic()
        with torch.autocast("cpu", enabled=rounds):
            total = model.eval()(pixels).sum()
        total.backward()
        seconds[rounds] = time.monotonic() - start
    model.train()
    return seconds[True] < seconds[False]


def main(task_file: str, result_file: str, wanted: str, minutes: str) -> None:
    (name, size), task = wanted.split("@"), np.load(task_file)
    photos, labels, side = task["photos"], task["labels"], int(size)
    torch.manual_seed(0)
    model, optimizer = _model(name, side, labels)
    scaling = [model.pretrained_cfg[key] for key in ("mean", "std")]
    finish = [transforms.ToTensor(), transforms.Normalize(*scaling)]
    crop = transforms.RandomResizedCrop(side, (0.8, 1.0), (0.6, 1.6))
    augmented = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *finish])
    plain = transforms.Compose([transforms.Resize((side, side)), *finish])

    def inputs(paths: Iterable[str], view: Any) -> Any:
        pixels = torch.stack([view(Image.open(path).convert("RGB")) for path in paths])
        return pixels.contiguous(memory_format=torch.channels_last)

    rounding = torch.autocast("cpu", enabled=_gains_from_bfloat16(model, side))
    # Moving variances of a MobileNet's silent channels would vanish, and blow up some test photos.
    model.train(not name.startswith("mobilenet"))
    seen, start, waiting = 0, time.monotonic(), list[int]()
    while (done := (time.monotonic() - start) / (60 * float(minutes))) < 1:
        waiting += torch.randperm(len(photos)).tolist() if len(waiting) < _BATCH else []
        rows, waiting = waiting[:_BATCH], waiting[_BATCH:]
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        with rounding:
            logits = model(inputs(photos[rows], augmented)).float()
        seen, targets = seen + len(rows), torch.tensor(labels[rows])
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimizer.step()
    took, parts = time.monotonic() - start, np.array_split(task["tested"], 32)
    with torch.inference_mode():
        scores = torch.cat([model.eval()(inputs(part, plain)) for part in parts]).numpy()
    np.savez(result_file, scores=scores, minutes=took / 60, epochs=seen / len(photos))


if __name__ == "__main__":
    main(*sys.argv[1:])
