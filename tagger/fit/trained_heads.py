"""The heads that a fit has trained: what each has learned from, and its out-of-fold votes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.models.heads import attention
from polytag.models.heads.attention import PatchAttention
from polytag.models.heads.examples import Votes
from polytag.support.arrays import Arrays
from polytag.tagger.evaluate.out_of_fold import rows_among
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.inference.votes import Ballot, trained_weights
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.keyed_arrays import KEY

# A row for each image with a vote. Its `fold` is the member that has not learned from it.
VOTED_TYPE = np.dtype([(KEY, "<u8"), ("fold", "i1")])
UNSEEN = -1  # The fold of an image that no member has learned from.
TAGS = "trained_tags"  # A key of fit.json: the names of the tags that each head knows.


@dataclass(frozen=True)
class TrainedHeads:
    """All heads of a fit have learned from the same images, in the same folds."""

    tags: dict[str, list[str]]  # By the name of the head.
    weights: Arrays
    voted: np.ndarray  # Of `VOTED_TYPE`.

    @classmethod
    def kept_in(cls, folder: TaggerFolder, head: Arrays) -> "TrainedHeads | None":
        """Returns those of the folder's model, whose head has these weights, if it has any."""
        tags = (folder.read_fit() or {}).get(TAGS)
        if (
            not (tags and head)
            or (voted := folder.read_array(folder.voted, "fit with --minutes")) is None
        ):
            return None
        weights = {key: v for name in tags for key, v in trained_weights(head, name).items()}
        return cls(tags, weights, np.array(voted))

    def ballot(self, frozen: FrozenFeatures) -> Ballot:
        backbone = frozen.model.backbone
        voters = [
            PatchAttention(n, backbone, *attention.sizes_of(self.weights, n)) for n in self.tags
        ]
        return Ballot(frozen, voters, self.weights)

    def members(self, split: Split, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the member that has seen nothing of each image's group, and whether there is one.

        New photos can join a group, or join two of different folds.
        """
        rows, places = rows_among(split, self.voted), np.unique(groups, return_inverse=True)[1]
        own = np.where(rows >= 0, self.voted["fold"][rows], UNSEEN)
        highest, lowest = np.full(len(groups), UNSEEN), np.full(len(groups), np.iinfo("i1").max)
        np.maximum.at(highest, places, own)
        np.minimum.at(lowest, places[own != UNSEEN], own[own != UNSEEN])
        return highest[places], (highest <= lowest)[places]

    def votes(
        self,
        frozen: FrozenFeatures,
        split: Split,
        groups: np.ndarray,
        wanted: np.ndarray,
    ) -> Sequence[Votes]:
        """Returns all that are cached, after computing those at the positions `wanted`."""
        places = {name: place for place, name in enumerate(frozen.model.classes.names)}
        (members, is_fair), found = self.members(split, groups), []
        every = self.ballot(frozen).of(split, wanted)
        for (name, tags), logits in zip(self.tags.items(), every, strict=True):
            own = logits[np.arange(len(split)), members.clip(0, logits.shape[1] - 1)]
            own[members == UNSEEN] = logits[members == UNSEEN].mean(1)
            own[~is_fair | (members >= logits.shape[1])] = np.nan
            classes = np.array([places.get(tag, -1) for tag in tags])
            found.append(Votes(name, trained_weights(self.weights, name), classes, own))
        return found

    def with_voted(self, hashes: np.ndarray) -> np.ndarray:
        """Returns `voted` with these images too. Deleted ones stay, since they may return."""
        new = np.setdiff1d(hashes, self.voted[KEY])
        added = np.rec.fromarrays([new, np.full(len(new), UNSEEN)], VOTED_TYPE)
        return np.concatenate([self.voted, added])
