"""The names that people give to the parts of a data set."""

import functools
import re

SPLITS = ("train", "val", "test")  # From the least held out to the most.
_MEANINGS = {
    **dict.fromkeys(("train", "training", "trn", "trainval", "restval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "testset"), "test"),
}
_FILLERS = {
    *("set", "split", "data", "dataset", "images", "image", "imgs", "img", "photos", "seg"),
    *("labels", "label", "annotations", "instances", "list", "metadata", "classes", "obj", "v"),
}
_SHARD = re.compile(r"\d-of-\d|\.(tar|zip|tgz)\b", re.IGNORECASE)


@functools.lru_cache(1024)
def split_meant(name: str) -> str:
    """The split that "Training", "val2017" or "test_set" means. "test tube" means none."""
    words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLERS]
    if _SHARD.search(name):  # It may have the data set's name too, or a hash.
        words = [word for word in words if word in _MEANINGS]
    return _MEANINGS.get(words[0], "") if len(words) == 1 else ""
