"""The options of the commands that make or use a model. The Python API takes the same ones."""

from dataclasses import dataclass

from polytag.data_processing.sources.annotations import PIXEL_RANGE, Annotations
from polytag.evaluation.operating_point import PRECISION, RECALL, Target
from polytag.settings.command_flags import CommandFlags
from polytag.support.errors import UsageError
from polytag.support.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from polytag.support.options import boolean, choice, comma_separated, integer, number, string

DEVICE_FLAGS = ("batch_size", "visiable_gpu", "num_gpus")
_MODEL = ("model_dir", "weights", "scores", "image_size", "resize")
_RECORDS = ("data_dir", "eval_split", "tfds_name", "tfds_data_dir")
_OF_ML_IMAGES = ("class_num", "resnet_size", "data_format", "pretrain_ckpt")


# fmt: off
@dataclass(frozen=True)
class EvaluateOptions:
    against: str = string("", "Another model or export: is the difference more than noise?")
    result: str = string("", "Also write the metrics to this JSON file.")


@dataclass(frozen=True)
class TargetOptions:
    precision_target: float | None = number(None, high=1, positive=True,
        help="The share of given tags that must be right, such as 0.9.")
    recall_target: float | None = number(None, high=1, positive=True,
        help="The share of true tags that must be given, such as 0.9.")
    per_tag: bool = boolean("Each tag must meet the target by itself, and not all together.")

    def __post_init__(self) -> None:
        if self.precision_target and self.recall_target:
            raise UsageError("give either --precision_target or --recall_target")
        if self.per_tag and not (self.precision_target or self.recall_target):
            raise UsageError("--per_tag needs --precision_target or --recall_target")

    @property
    def target(self) -> Target | None:
        stated = {PRECISION: self.precision_target, RECALL: self.recall_target}
        return next((Target(kind, v, self.per_tag) for kind, v in stated.items() if v), None)


@dataclass(frozen=True)
class CalibrateOptions(TargetOptions):
    tune_prior: bool = boolean("Also choose the --prior_adjust with the best CF1@5.")


@dataclass(frozen=True)
class FitOptions(TargetOptions):
    missing_tags: bool = boolean(
        "A tag that a photo does not list may still apply to it. Keywords imply this.")
    fresh: bool = boolean("Start without what the folder remembers. `revert` undoes that.")


@dataclass(frozen=True)
class DistillOptions:
    output: str = string("", "The model folder of the student.")
    images: str = string("", "Unlabelled photos to learn from too: a folder, a list or records.")
    overwrite: bool = boolean("Replace an earlier student there, once the new one is done.")


@dataclass(frozen=True)
class RevertOptions:
    to: int | None = integer(None, "The version's number. Unset: the one before this.", low=1)


@dataclass(frozen=True)
class LabelsOptions:
    output: str = string("", "The CSV file to write.")


@dataclass(frozen=True)
class ReportOptions:
    output: str = string("", "The page to write. The CSV gets its name with .suspects.csv.")
    train_images: int = integer(20_000, "Training images to search for wrong labels too.")
    suspects: int = integer(500, "Labels to list per split and kind of error.", low=1)
    picture_megabytes: int = integer(20, "The room for pictures in the page.", low=1, high=400)


@dataclass(frozen=True)
class ExportOptions:
    output: str = string("", "The folder to write into.")
    format: str = choice("savedmodel", ("savedmodel", "onnx", "litert"), "The runtime it is for.")
    quantize: bool = boolean("Make an int8 model of about a quarter of the size (onnx and litert).")
    full_integer: bool = boolean(
        "With --quantize, a LiteRT model with no float in it, as accelerators need.")
    keep_exemplars: bool = boolean(
        "Export the exact head and trained_on.json, which give away the training photos' labels.")
    overwrite: bool = boolean("Replace an earlier export in that folder.")


@dataclass(frozen=True)
class JobOptions:
    images: str = string("", "An image, a folder, a list or records, on a disk or in a bucket.")
    result: str = string("", "The file to write: CSV if it ends in .csv, else JSON Lines.")
    image_root: str = string("", "The folder that a list's names are relative to.")
    pixel_range: str = comma_separated(f"{PIXEL_RANGE} Unset: the model's.")
    task_index: int = integer(0, "This machine's number in a job array, from 0.")
    task_count: int = integer(1, "The number of machines in the job array.", low=1)
    ten_crop: bool = boolean("Average the corners and the centre, each also mirrored.")
    boxes: str = string("", "A table of name, x0, y0, x1, y1 in pixels: tag these regions instead.")


@dataclass(frozen=True)
class TagOptions:
    top_k_pred: int | None = integer(None, "List each image's best tags, this many.", low=1)
    threshold: float | None = number(None, high=1,
        help="List the tags that score at least this; 0 lists all.")
    hierarchy: bool = boolean("Raise each class's score to the highest among its descendants.")
    dictionary: str = string("", "A class list, for the names and parents that a model lacks.")
    uncertain: int | None = integer(None, "Write a sheet of this many photos to label next.", low=1)
    xmp: bool = boolean("Write the tags as keywords into XMP sidecars. --result is then optional.")
    unfamiliar: bool = boolean("Also say, from 0 to 1, how unlike the training photos each one is.")


@dataclass(frozen=True)
class ExplainOptions:
    images: str = string("", "The photo.")
    result: str = string("", "The PNG file to write.")
    tag: str = string("", "The tag to show. Unset: those that the photo gets, or else its best.")


@dataclass(frozen=True)
class LibraryOptions:
    images: str = string("", "The folder of photos.")


@dataclass(frozen=True)
class DoctorOptions:
    output: str = string("", "The file for the findings. Unset: polytag-doctor.txt.")


@dataclass(frozen=True)
class ServeOptions:
    host: str = string("127.0.0.1", "The address to listen on. 0.0.0.0 opens it to other machines.")
    port: int = integer(8000, "0 takes any free one.", high=65535)
    allowed_hosts: str = comma_separated(
        "Further names by which it is reached, such as a proxy's. Their pages may post to it.")
    max_body_mb: int = integer(32, "A larger body gets 413.", 1, MAX_IMAGE_BYTES >> 20)
    max_megapixels: int = integer(80, "A larger image gets 413.", 1, MAX_PIXELS // 10**6)
    max_queue: int = integer(64, "With this many images at work, a request gets 503.", low=1)


@dataclass(frozen=True)
class LabelOptions:
    images: str = string("", "The folder of photos. Unset: the one that the model folder last had.")
    classes: str = string("", "A class list, whose names become tags.")
    search_ckpt: str = string("", "The SigLIP that finds photos by a phrase if the backbone reads "
        "no text, or `none`. Unset: google/siglip-base-patch16-224.")
    port: int = integer(8765, "0 takes any free one.", high=65535)
    no_browser: bool = boolean("Only print the link, and do not open it.")
    seed: int = integer(1234, "Seeds the choice of photos.")
# fmt: on


_FIT_HELPS = {
    "model_dir": "Where the model goes, with its report, labels and small copies of the photos.",
    "minutes": "The time that it may take, without downloads. With it, a refit trains again.",
    "pretrain_ckpt": "The backbone: a Hugging Face name or a folder. Unset: the best in a trial.",
    "image_size": "The side of the network's input. Unset: the best on your photos.",
    "resize": "How a picture becomes a square. Unset: squash.",
    "precision": "Of the training images' features. Unset: the one that is clearly fastest.",
    "head": "A fitted head, such as kernel, becomes the model's and rules out fine-tuning. Any "
    "other is the one that fine-tuning trains with. Unset: mixed, and fine-tuning with linear.",
    "loss": "softmax makes a single-label model. Unset: as the labels are.",
    "batch_size": "Images per step of fine-tuning. Unset: 32 per device.",
    "task_index": "This task's number in a job array, from 0.",
    "task_count": "The number of tasks that only compute features, for a later fit.",
}
_SHAPE = {
    "image_size": "The input's side. Unset: the model's.",
    "resize": "How a picture becomes a square. Unset: the model's.",
}
_BATCH = {"batch_size": "Images at a time. Unset: what suits the runtime."}
_FOLDER = _SHAPE | {"model_dir": "A model folder, or an ML-Images checkpoint."}
_ANY_MODEL = _SHAPE | _BATCH | {"model_dir": "A model folder, an export or a checkpoint."}
_LABELLED = {
    "split": "The split to use. Unset: test, or else the most held out one.",
    "pixel_range": f"{PIXEL_RANGE} Unset: the model's.",
}
_PICTURES = _ANY_MODEL | dict.fromkeys(
    _OF_ML_IMAGES, "Accepted for ML-Images' scripts. Unset: the model's."
)

# fmt: off
FIT = CommandFlags(
    [Annotations, FitOptions], [*_FIT_HELPS, "shrink", "engine", "visiable_gpu", "num_gpus"],
    _FIT_HELPS | {"split": "The split to train on. Unset: train, and others are only measured."},
    required=["model_dir"], implied={"recipe": "auto"}, remembers=True,
)
_DISTILL_HELPS = {
    "model_dir": "The teacher: a model folder, an export or a checkpoint.",
    "minutes": "The time that it may take, without downloads.",
    "pretrain_ckpt": "The student's starting weights. Unset: timm's MobileNetV3, large.",
    "image_size": "The side of the student's input. Unset: 256, or the teacher's if larger.",
    "max_iter": "The steps to train for, whatever the time. Unset: those that fit --minutes.",
    "epochs": "The length in epochs instead.",
    "lr": "The peak rate of the backbone. Unset: 0.0001 x sqrt(batch / 32).",
    "augment": "light also flips photos, which is wrong for tags such as `left`. Unset: crop.",
    "precision": "Of the student's backbone while it trains. Unset: float32.",
}
DISTILL = CommandFlags(
    [DistillOptions], [*_DISTILL_HELPS, *DEVICE_FLAGS, "cpu_devices", "engine", "random_seed"],
    _DISTILL_HELPS, required=["model_dir", "output"],
)
_A_FIT = {"model_dir": "A model folder from `fit`."}
HISTORY = CommandFlags([], ["model_dir"], _A_FIT, required=["model_dir"])
REVERT = CommandFlags([RevertOptions], ["model_dir"], _A_FIT, required=["model_dir"])
EXPORT_LABELS = CommandFlags(
    [LabelsOptions], ["model_dir"], _A_FIT, required=["model_dir", "output"]
)
_LABEL_HELPS = {
    "model_dir": "A new folder, or one from `fit` or `label`.",
    "pretrain_ckpt": "A new folder's backbone: a Hugging Face name or a folder. Unset: SigLIP.",
    "image_size": "A new folder's input size. Unset: the largest that takes five minutes for all.",
    "precision": _FIT_HELPS["precision"],
}
LABEL = CommandFlags(
    [LabelOptions], [*_LABEL_HELPS, "visiable_gpu", "num_gpus"], _LABEL_HELPS,
    required=["model_dir"], implied={"recipe": "auto"},
)
EVALUATE = CommandFlags(
    [EvaluateOptions, Annotations],
    [*_MODEL, *DEVICE_FLAGS, "data_dir", "eval_split", "prior_adjust"],
    _ANY_MODEL | _LABELLED | {
        "data_dir": "Records: a folder of shards, or one that holds val/. Unset: none.",
        "rename": "A table of old,new, as in `convert`. It also renames an older model's tags.",
    },
    required=["model_dir"],
)
CALIBRATE = CommandFlags(
    [CalibrateOptions, Annotations], [*_MODEL, *_RECORDS, *DEVICE_FLAGS, "prior_adjust"],
    _FOLDER | _BATCH | _LABELLED, required=["model_dir"], without=["dry_run"],
)
REPORT = CommandFlags(
    [ReportOptions, Annotations], [*_MODEL, *_RECORDS, *DEVICE_FLAGS],
    _FOLDER | _BATCH | _LABELLED, required=["model_dir", "output"], without=["dry_run"],
)
EXPORT = CommandFlags(
    [ExportOptions, Annotations], [*_MODEL, "data_dir", "eval_split"],
    _FOLDER | _LABELLED | {
        "data_dir": "Records to measure the export on, and to calibrate int8. Unset: the model's.",
        "images": "Photos in place of those records.",
        "labels": "Their annotations, to measure the cost in mAP.",
    },
    required=["model_dir", "output"], renamed={"format": "labels_format"}, without=["dry_run"],
)
PREDICT = CommandFlags(
    [JobOptions, TagOptions], [*_MODEL, *DEVICE_FLAGS, "prior_adjust", *_OF_ML_IMAGES], _PICTURES,
    required=["model_dir", "images"], without=["ten_crop"],
)
EXPLAIN = CommandFlags(
    [ExplainOptions], [*_MODEL, *DEVICE_FLAGS[1:]],
    _SHAPE | {"model_dir": _ANY_MODEL["model_dir"]},
    required=["model_dir", "images", "result"],
)
REMOVE_GUESSES = CommandFlags([LibraryOptions], required=["images"])
EXTRACT_FEATURES = CommandFlags(
    [JobOptions], [*_MODEL, *DEVICE_FLAGS, *_OF_ML_IMAGES],
    _PICTURES | {"result": "The file to write: an .npy array, or else text."},
    required=["model_dir", "images", "result"], without=["boxes"],
)
SERVE = CommandFlags(
    [ServeOptions], [*_MODEL, *DEVICE_FLAGS, "prior_adjust"], _ANY_MODEL,
    required=["model_dir", "host"],
)
# fmt: on
