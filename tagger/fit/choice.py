"""Which backbone, at which size, is the most accurate that the time allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polytag.models.backbones.base import Backbone
from polytag.models.backbones.dinov2 import DINOv2
from polytag.models.backbones.siglip import SigLIP
from polytag.models.backbones.siglip_dinov2 import SigLIPWithDINOv2
from polytag.models.heads import kernel_ridge, missing_tags
from polytag.tagger.fit.budget import in_words
from polytag.tagger.fit.machine import Machine

SIGLIP = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
DINOV2_BASE = "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415"
DINOV2_SMALL = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
MEGABYTES = {SIGLIP: 813, DINOV2_BASE: 346, DINOV2_SMALL: 88}
_SMALL = DINOv2(hidden_size=384, attention_heads=6, mlp_size=1536)
_TEXT_MULTIPLY_ADDS = 5.5e9  # Of one name, in SigLIP's base model.
_SECONDS_PER_CELL = 1e-6  # For thresholds, metrics and the report, by image and class.
_SECONDS_TO_LOAD_AND_SAVE = 12.0
_PLANNED_SHARE = 0.9  # Of the time left, since speeds vary.


@dataclass(frozen=True)
class Candidate:
    source: str  # As `--pretrain_ckpt` takes it.
    backbone: Backbone  # With its sizes, from which its time follows.
    image_size: int
    # With fewer images, its gain over the smaller backbones below is less than the noise.
    fewest_images: float = 0
    fewest_without_names: float = 0  # The same, if the classes have none.

    def __str__(self) -> str:
        names = (part.partition("@")[0] for part in self.source.split("+"))
        return f"{' + '.join(names)} at {self.image_size} px"


# The most accurate first; docs/fit.md has the measurements.
LADDER = [
    Candidate(f"{SIGLIP}+{DINOV2_BASE}", SigLIPWithDINOv2.of(SigLIP(), DINOv2()), 224, 2000),
    Candidate(f"{SIGLIP}+{DINOV2_SMALL}", SigLIPWithDINOv2.of(SigLIP(), _SMALL), 224, 2000),
    Candidate(SIGLIP, SigLIP(), 224, fewest_without_names=500),
    Candidate(SIGLIP, SigLIP(), 192, fewest_without_names=math.inf),
    Candidate(SIGLIP, SigLIP(), 160, fewest_without_names=math.inf),
    *(Candidate(DINOV2_SMALL, _SMALL, size) for size in (224, 196, 168, 140, 112)),
]
FOR_NAMES_ALONE = LADDER[2]


def sizes_of(source: str, backbone: Backbone, size: int) -> list[Candidate]:
    """Offers a backbone that the user chose, from its usual size down to half of that."""
    step = max(backbone.size_step, size // 8 // backbone.size_step * backbone.size_step)
    sizes = range(size, (size - 1) // 2, -step) if backbone.multiply_adds(size) else [size]
    return [Candidate(source, backbone, each) for each in sizes]


@dataclass(frozen=True)
class Workload:
    machine: Machine
    images: int  # To train on.
    other_images: int  # To evaluate on.
    classes: int
    named: bool
    missing_tags: bool = False

    def can_tell_gain(self, candidate: Candidate) -> bool:
        unnamed = 0 if self.named else candidate.fewest_without_names
        return self.images >= max(candidate.fewest_images, unnamed)

    def per_image(self, candidate: Candidate) -> float:
        network = candidate.backbone.multiply_adds(candidate.image_size)
        return network / self.machine.network_rate + self.machine.decoding_seconds

    def solving(self, candidate: Candidate, images: int) -> float:
        """Returns the seconds from features to a saved model."""
        width = 4 * getattr(candidate.backbone, "hidden_size", 512)  # At most.
        products = kernel_ridge.multiply_adds(images, width, self.classes)
        if self.missing_tags and images * self.classes <= missing_tags.MOST_CELLS:
            products *= missing_tags.COST
        rest = _SECONDS_PER_CELL * images * self.classes + _SECONDS_TO_LOAD_AND_SAVE
        return 2 * products / self.machine.solver_rate + rest

    def seconds(self, candidate: Candidate) -> float:
        reads = self.named and isinstance(candidate.backbone, SigLIP)
        names = self.classes * _TEXT_MULTIPLY_ADDS / self.machine.solver_rate if reads else 0
        features = (self.images + self.other_images) * self.per_image(candidate)
        return names + features + self.solving(candidate, self.images)


def _reasons(
    found: Sequence[Candidate], place: int, work: Workload, left: float, only: str
) -> Iterator[str]:
    needed = work.seconds(found[place])
    if not found[place].backbone.multiply_adds(found[place].image_size):
        yield f"{only}, and its speed is not known in advance"
    elif needed > left:
        yield f"it is the fastest, though all images need about {in_words(needed)}"
    else:
        best = "it is the most accurate that fits" if len(found) > 1 else only
        yield f"{best}, and it takes about {in_words(needed)} of the {in_words(left)} left"
    if place:
        yield f"{found[place - 1]} would need {in_words(work.seconds(found[place - 1]))}"


def choose(
    candidates: Sequence[Candidate], work: Workload, left: float, only: str = ""
) -> tuple[Candidate, str]:
    """Returns the first that fits into `left` seconds, or else the last, and says why.

    `only` is the reason to give if there is no other.
    """
    found = [each for each in candidates if work.can_tell_gain(each)] or candidates
    fitting = (at for at, each in enumerate(found) if work.seconds(each) <= _PLANNED_SHARE * left)
    place = next(fitting, len(found) - 1)
    reasons = list(_reasons(found, place, work, left, only))
    if not place and found[0] != candidates[0]:
        reasons.append(f"a larger one is not measurably better on {work.images:,} photos")
    return found[place], "; ".join(reasons)
