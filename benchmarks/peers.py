"""timm, torchvision and transformers at the same work. Runs in the peers' own environment."""

import os
from collections.abc import Iterator
from typing import Any

import timm
import torch
from PIL import Image
from torchvision import transforms

from polytag.benchmarks.workload import (
    CLASSES,
    FEATURE_WARM_UP,
    SIZE,
    WARM_UP_STEPS,
    rate,
    read_list,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _augmentation() -> Any:
    jitter = transforms.ColorJitter(32 / 255, 0.5, 0.5, 0.2)
    thirds = [
        transforms.Compose(steps)
        for steps in ([transforms.RandomRotation(45), jitter], [jitter], [])
    ]
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE, (0.7, 1.0), (0.75, 1.33)),
            transforms.RandomHorizontalFlip(),
            transforms.RandomChoice(thirds),
        ]
    )


class Photos(torch.utils.data.Dataset):
    def __init__(self, listing: str, transform: Any) -> None:
        self.rows = read_list(listing)
        self.transform = transforms.Compose(
            [transform, transforms.ToTensor(), transforms.Normalize([0.5], [0.5])]
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        path, tags = self.rows[index]
        labels = torch.zeros(CLASSES)
        labels[tags] = 1
        return self.transform(Image.open(path).convert("RGB")), labels


def _loader(listing: str, transform: Any, batch_size: int) -> Iterator[Any]:
    loader = torch.utils.data.DataLoader(
        Photos(listing, transform),
        batch_size,
        shuffle=True,
        num_workers=len(os.sched_getaffinity(0)),
        drop_last=True,
        pin_memory=DEVICE == "cuda",
        persistent_workers=True,
    )
    while True:
        yield from loader


def _network(name: str = "resnet50") -> Any:
    return timm.create_model(name, num_classes=CLASSES).to(
        DEVICE, memory_format=torch.channels_last
    )


def train(listing: str, batch_size: int, steps: int, network: str = "resnet50") -> float:
    model = _network(network)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4)

    def losses() -> Iterator[float]:
        for images, labels in _loader(listing, _augmentation(), batch_size):
            logits = model(images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last))
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return rate(losses(), batch_size, WARM_UP_STEPS, steps)


def feed(listing: str, batch_size: int, steps: int) -> float:
    return rate(_loader(listing, _augmentation(), batch_size), batch_size, 20, steps)


def predict(listing: str, batch_size: int, steps: int) -> float:
    model = _network().eval()
    view = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(SIZE)])
    with torch.inference_mode():
        scores = (
            model(images.to(DEVICE, memory_format=torch.channels_last)).sigmoid().cpu()
            for images, _ in _loader(listing, view, batch_size)
        )
        return rate(scores, batch_size, WARM_UP_STEPS, steps)


def features(
    listing: str, source: str, size: int, precision: str, batch_size: int, steps: int
) -> float:
    import transformers  # Slow to import, and only needed here.

    kind = getattr(torch, precision)
    model = transformers.AutoModel.from_pretrained(source, dtype=kind, attn_implementation="sdpa")
    model = getattr(model, "vision_model", model).to(DEVICE).eval()
    view = transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC)
    with torch.inference_mode():
        outputs = (
            model(images.to(DEVICE, kind)) for images, _ in _loader(listing, view, batch_size)
        )
        pooled = (
            torch.cat([o.pooler_output, o.last_hidden_state.mean(1)], 1).cpu() for o in outputs
        )
        return rate(pooled, batch_size, FEATURE_WARM_UP, steps)
