"""MODEL_CARD.md: what someone who is handed an export needs to know. It names no path."""

import re
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records.seen_images import SEEN_FILE
from polytag.evaluation.figures import Figures
from polytag.evaluation.operating_point import Target
from polytag.models.heads import exemplars
from polytag.settings.commands import ExportOptions
from polytag.tagger.evaluate.out_of_fold import OUT_OF_FOLD
from polytag.tagger.export.recipe import preprocessing_steps, scoring_rule, tagging_rule
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model import hub
from polytag.tagger.model.derived import metrics_of
from polytag.tagger.model.description import Description
from polytag.tagger.model.export_format import FILES
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.loading import parts_of
from polytag.tagger.model.trained_model import TrainedModel

# As their model cards state it.
_LICENCES = dict.fromkeys(
    (
        *("google/siglip-base-patch16-224", "google/vit-base-patch16-224", "microsoft/resnet-50"),
        *("google/siglip2-base-patch16-224", "facebook/dinov2-base", "facebook/dinov2-small"),
        *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"),
        *("timm/mobilenetv4_conv_small.e2400_r224_in1k", "timm/mobilenetv3_large_100.ra_in1k"),
        "timm/mobilenetv3_small_100.lamb_in1k",
    ),
    "Apache 2.0",
)
_CLASSES_SHOWN = 20
_WITH_POLYTAG = """import polytag

tagger = polytag.load(".")  # This folder.
print(tagger.tag("photo.jpg"))
"""
_OPENING = {
    "onnx": (
        "import onnxruntime",
        'scores, _ = onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})',
    ),
    "litert": (
        "from ai_edge_litert.interpreter import Interpreter",
        'scores = Interpreter("model.tflite").get_signature_runner()(pixels=pixels)["scores"]',
    ),
    "integers": (
        "from ai_edge_litert.interpreter import Interpreter",
        'run = Interpreter("model.tflite").get_signature_runner()\n'
        'scale, zero_point = run.get_output_details()["logits"]["quantization"]\n'
        'logits = (run(pixels=pixels)["logits"].astype(float) - zero_point) * scale\n'
        "scores = {scores}",
    ),
}
_WITH_RUNTIME = """import json
import numpy as np
{imports}
from PIL import Image, ImageOps

about = json.load(open("polytag.json", encoding="utf-8"))
photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("{mode}")
pixels = np.array({resized}).reshape(1, {size}, {size}, {channels})
{run}
print({{about["classes"][i]: float(scores[0, i]) for i in np.argsort(-scores[0])[:5]}})
"""
_WITH_TENSORFLOW = """import json
import tensorflow as tf

about = json.load(open("polytag.json", encoding="utf-8"))
model = tf.saved_model.load(".")  # This folder.
found = model.signatures["serving_default"](image_bytes=tf.io.read_file("photo.jpg")[None])
scores = found["scores"][0].numpy()
for index in scores.argsort()[::-1][:5]:
    print(about["classes"][index], scores[index])
"""


def descriptors_held(model: TrainedModel) -> int:
    """Returns the number of training images whose features the model holds."""
    return max(exemplars.count(model.weights), model.head.held_images)


def _code(text: str) -> str:
    """Quotes a text so that Markdown shows it as it is."""
    text = " ".join(text.encode(errors="backslashreplace").decode().split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _licence(source: str) -> str:
    if hub.is_hub_name(source):
        name = source.partition("@")[0]
        licence = _LICENCES.get(name, "not known to polytag; see its page")
        return f"[{name}](https://huggingface.co/{name}). Licence: {licence}."
    place = Path(source).expanduser()
    card = (place if place.is_dir() else place.parent) / "README.md"
    text = card.read_text("utf-8", "replace") if card.is_file() else ""
    stated = re.match(r"---\n(?:(?!---).*\n)*?license: *(\S.*)", text)
    licence = _code(stated[1]) if stated else "not known to polytag; ask whoever supplied them"
    return f"local weights. Licence: {licence}."


def _backbone(model: TrainedModel) -> list[str]:
    if model.imported:
        return ["The weights were imported from another program. Their licence is not known."]
    if not model.config.pretrain_ckpt:
        return ["It was trained from scratch, so no licence of pretrained weights applies."]
    sources = [f"- {_licence(source)}" for source in parts_of(model.config.pretrain_ckpt)]
    return ["It contains these pretrained weights, whose licence goes with it:", "", *sources]


def _data(model: TrainedModel, images: int, lists_images: bool, is_student: bool) -> list[str]:
    names, known = model.classes.names, model.classes.known
    shown = ", ".join(map(_code, names[:_CLASSES_SHOWN]))
    more = f", and {len(names) - _CLASSES_SHOWN:,} more" if len(names) > _CLASSES_SHOWN else ""
    size = f"{images:,}" if images else f"at least {max(known, default=0):,}"
    learned = (
        f"It learned from {size} images with {sum(model.classes.positives):,} positive labels."
    )
    if not known:
        learned = "Its training data is not known." if model.imported else "It saw only the names."
    if is_student:
        learned = f"It learned from a larger model's outputs for {size} images."
    privacy = "It holds no descriptors of training images."
    if count := descriptors_held(model):
        privacy = (
            f"**It holds descriptors of {count:,} training images**, from which their labels "
            "follow. Whoever has it can test whether a photo was among them."
        )
    if lists_images:
        privacy += f" `{SEEN_FILE}` tells whether it trained on a given file."
    return [f"{learned} Its {len(names):,} tags are {shown}{more}.", "", privacy]


def _metrics(
    stored: dict[str, Any] | None, fit: dict[str, Any] | None, target: Target | None
) -> list[str]:
    if stored is None:
        if fit and (cause := fit.get("no_estimate")):
            return [f"How good it is has not been measured, since {cause}."]
        return ["These weights have no metrics on record. `polytag evaluate` measures them."]
    lines = []
    for name, found in ({stored["split"]: stored} | stored.get("other_splits", {})).items():
        unseen = "Training images, each scored without its own labels"
        # Any other name is that of the user's file or folder.
        label = unseen if name == OUT_OF_FOLD else f"`{name}`" if name in SPLITS else "Other images"
        figures = Figures(found, found.get("chosen_here", ())).lines(label)
        # Those at thresholds may be from before the target was set.
        lines += [f"- {line}" for line in (figures[:1] if target else figures)]
    lines += [f"- The thresholds are tuned for {target}."] if target else []
    if fit and (expected := fit.get("estimate")):
        lines.append(
            f"- Estimate for a test set of {expected['images']} new photos from the same source: "
            f"mAP {expected['mAP']:.3f}"
        )
    return lines


def _example(kind: str, description: Description) -> list[str]:
    if kind == "savedmodel":
        return [
            "It takes encoded files, and preprocesses them itself.",
            "",
            f"```python\n{_WITH_TENSORFLOW}```",
        ]
    sides = ((settings := description.preprocessing).size,) * 2
    resized = {
        "squash": f"photo.resize({sides})",
        "pad": f"ImageOps.pad(photo, {sides})",
        "center": f"ImageOps.fit(photo, {sides}, bleed=0.0625)",
        "crop": f"photo.crop([n * f for f in (0.1, 0.9) for n in photo.size]).resize({sides})",
    }[settings.resize]
    imports, run = _OPENING[kind]
    squashed = (
        "np.exp(logits) / np.exp(logits).sum()"
        if description.softmax
        else "1 / (1 + np.exp(-logits))"
    )
    run = run.replace("{scores}", squashed)
    mode = "RGB" if settings.channels == 3 else "L"
    plain = _WITH_RUNTIME.format(
        imports=imports, run=run, resized=resized, mode=mode, **vars(settings)
    )
    return [
        f"```python\n{_WITH_POLYTAG}```",
        "",
        "Without polytag, where Pillow only comes close to the steps below, and so do the scores:",
        "",
        f"```python\n{plain}```",
    ]


def model_card(
    opened: OpenedModel,
    model: TrainedModel,
    options: ExportOptions,
    costs: list[str],
    lists_images: bool,
) -> str:
    """`model` is what ships of the `opened` one, and `costs` say what it has lost on the way."""
    kind, int8 = options.format, options.quantize
    size, folder = model.config.image_size, TaggerFolder(opened.path)
    description, feature_width = model.describe(), model.trace()[1]
    fit = None if model.imported else folder.read_outcome(opened.digest)
    stored = metrics_of(folder, opened.trained) if opened.trained and not model.imported else None
    images = 0 if model.imported else (fit or folder.read_description())["images"]
    steps = (f"{n}. {step}" for n, step in enumerate(preprocessing_steps(description), 1))
    scores = "sum to 1" if description.softmax else "lie from 0 to 1, each by itself"
    if description.structure:
        scores = "lie from 0 to 1" + (" and sum to 1 in a group" if model.classes.one_of else "")
    outputs = f"It gives `scores`, which {scores}, and `features` of {feature_width:,} values."
    outputs = scoring_rule(description) if options.full_integer else outputs
    sections = {
        "# An image tagger": [
            f"`{FILES[kind][0]}` is a {model.backbone} with a {model.config.head} head, for "
            f"squares of {size} pixels, in {'int8' if int8 else 'float32'}. {outputs} "
            f"`polytag.json` has the `classes` in order. {tagging_rule(description)}"
        ],
        "## Example": _example("integers" if options.full_integer else kind, description),
        "## Data": _data(model, images, lists_images, "teacher" in (fit or {})),
        "## Metrics": _metrics(stored, fit, model.target),
        "## What exporting costs": costs
        and [*costs, "", "The metrics above are from before that."],
        "## Backbone and licence": _backbone(model),
        "## Preprocessing": list(steps),
    }
    return "\n".join("\n".join([title, "", *body, ""]) for title, body in sections.items() if body)
