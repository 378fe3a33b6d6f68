"""The page's backbones, which give features, vectors of texts and heat maps, with TensorFlow."""

import dataclasses
import threading
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from polytag.data_processing.records.split import Split
from polytag.models.backbones.siglip import SigLIP
from polytag.models.heads import DEFAULT_FITTED_HEAD, HEADS, kernel
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.gaussian_process import Projection, TagClassifier
from polytag.models.heads.mixed import PLAIN_VIEW
from polytag.settings.config import Config
from polytag.support.console import log, quietly
from polytag.support.errors import UserError
from polytag.support.process import return_freed_memory
from polytag.support.vectors import Scaling
from polytag.tagger.evaluate.explainer import CachedExplainer
from polytag.tagger.fit import choice as ladder
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.class_names import TextEncoder, caption
from polytag.tagger.fit.planning import Plan, Planner
from polytag.tagger.label.collection import Collection
from polytag.tagger.label.feature_space import FeatureSpace
from polytag.tagger.model.folder import Choice, TaggerFolder
from polytag.tagger.model.label_store import CHOICE, LabelStore
from polytag.training.engines.failures import explained_failures

_MINUTES = 5  # For the features of a new folder, at the size that it is given.
_TYPICAL_LABELLED = 2000
_PER_CPU, _PER_GPU, _FROM_THE_CACHE = 48, 512, 1024  # Photos at a time, for which a text may wait.


class Network:
    """A frozen backbone, with its text tower if it has one. It runs one thing at a time."""

    def __init__(self, plan: Plan, texts: TextEncoder | None, collection: Collection) -> None:
        self._plan, self._texts, self._collection = plan, texts, collection
        self.frozen, self._lock = plan.frozen, threading.Lock()
        start = -self.frozen.widths[-1]
        end = start + (texts.width if texts else 0)
        self.features = FeatureSpace(self._scaling_of, slice(start, end or None))
        self._words: dict[str, np.ndarray] = {}
        self._absent: set[int] = set()  # The keys that the cache was found to lack.
        if texts:  # That briefly takes its memory twice, so it comes before the features.
            return_freed_memory()
            texts.warm_up(plan.devices)

    @property
    def reads(self) -> bool:
        return self._texts is not None

    def _scaling_of(self, described: np.ndarray) -> Scaling:
        head, none = self._plan.model.head, np.zeros(0)
        assert isinstance(head, kernel.Kernel)
        labels = Labels(scipy.sparse.csr_matrix((0, 1)), none, none)
        examples = Examples(self.frozen.pooled(described), labels, none, described=described)
        return head.problem(examples, PLAIN_VIEW).scaling

    def _next_rows(self) -> np.ndarray:
        """Those in the cache come first. The rows are shuffled, so the first are a fair sample."""
        shown = self._collection.shown
        keys = self._collection.keys[: len(shown)]
        rows = np.flatnonzero(shown & ~self.features.has(keys))
        unseen = rows[[key not in self._absent for key in keys[rows].tolist()]][:_FROM_THE_CACHE]
        if not len(unseen):
            return rows[: _PER_GPU * len(self._plan.devices.gpus) or _PER_CPU]
        is_cached = self.frozen.cache.has(keys[unseen])
        self._absent.update(keys[unseen[~is_cached]].tolist())
        return unseen[is_cached] if is_cached.any() else self._next_rows()

    def add_features(self) -> bool:
        """Adds those of some more photos. Returns False if no photo lacks them."""
        if not len(rows := self._next_rows()):
            return False
        split = self._collection.split(rows)
        with self._lock, quietly(), explained_failures(self._plan.model.config.model_dir, [split]):
            described = self.frozen.of(split)[0]
        self.features.add(rows, split.feature_keys(), described)
        del described
        return_freed_memory()
        return True

    def words(self, texts: Sequence[str]) -> np.ndarray:
        """Returns a column for each text."""
        assert self._texts
        if new := [text for text in dict.fromkeys(texts) if text not in self._words]:
            with self._lock:
                vectors = self._texts.vectors(list(map(caption, new)), self._plan.devices)
            self._words |= zip(new, vectors, strict=True)
        return np.stack([self._words[text] for text in texts], 1)

    def heatmap(self, row: int, classifier: TagClassifier, projection: Projection) -> np.ndarray:
        """Returns [rows, columns]: how much each part of a photo speaks for the tag."""
        (scaling, axes), model = projection, self._plan.model
        head = {
            kernel.CENTRE: scaling.centre,
            kernel.SCALE: scaling.scale,
            kernel.SUPPORT_VECTORS: classifier.vectors[classifier.support] @ axes.T,
            kernel.COEFFICIENTS: classifier.coefficients[:, None].astype(np.float32),
            kernel.PRIOR: np.array([0.5], np.float32),
            kernel.CALIBRATION: np.array([1, 0], np.float32),
        }
        model = dataclasses.replace(model, weights=model.weights | head)
        with self._lock:
            explainer = CachedExplainer(model, self.frozen, most_computed=1)
            return next(explainer.heatmaps(self._collection.split([row])))[1][0]


def _planner(config: Config, folder: TaggerFolder) -> Planner:
    """It takes the folder's head, whose features the cache has, unless that is no kernel head."""
    head = folder.read_description()["flags"]["head"] if folder.holds_a_fit() else config.head
    if not issubclass(HEADS.load(head), kernel.Kernel):
        head = DEFAULT_FITTED_HEAD
    return Planner(dataclasses.replace(config, head=head), folder, Budget(_MINUTES))


def _choose(planner: Planner, sample: Split, photos: int) -> Choice:
    """SigLIP reads the tags' names, which is worth more at first than any other backbone's lead."""
    labelled = min(photos, _TYPICAL_LABELLED)
    work = ladder.Workload(planner.measure(sample), labelled, photos - labelled, 1, named=True)
    return planner.choice_for(*planner.untried(work, ladder.SIGLIP), work)


def _network(planner: Planner, choice: Choice, collection: Collection) -> Network:
    model = planner.own_model(choice) or planner.pretrained(choice.source)[1]
    texts = None
    if isinstance(model.backbone, SigLIP):
        try:
            texts = planner.text_encoder(choice)
        except (UserError, OSError) as error:
            log.warning("the backbone's text tower is not at hand: %s", error)
    return Network(planner.for_features(choice, model), texts, collection)


def main_network(
    config: Config, folder: TaggerFolder, collection: Collection, photos: int
) -> Network:
    """Returns that of the folder's model or of the page's last run, or else chooses one."""
    planner, fit = _planner(config, folder), folder.read_fit()
    choice = folder.earlier_choice(config.minutes)
    if not choice or planner.is_overruled(choice):
        if fit and fit["images"]:
            raise UserError("this folder's model has another backbone; `polytag fit` changes that")
        sample = collection.split(np.flatnonzero(collection.shown))
        choice = _choose(planner, sample, photos)
        with LabelStore.opened(folder.path) as store:
            store.add(CHOICE, "", vars(choice))
    return _network(planner, choice, collection)


def search_network(
    config: Config, source: str, folder: TaggerFolder, collection: Collection
) -> Network:
    """Returns a SigLIP at a size that is quick, for a main network that reads no text."""
    given = config.given - {"image_size", "precision"}
    own = dataclasses.replace(config, pretrain_ckpt=source or ladder.SIGLIP, given=given)
    planner, rows = Planner(own, folder, Budget(_MINUTES)), np.flatnonzero(collection.shown)
    machine = planner.measure(collection.split(rows))
    sizes = planner.candidates()
    work = ladder.Workload(machine, 1, len(rows), 1, named=True)
    choice = planner.choice_for(sizes[len(sizes) // 2], "", work)
    if not (found := _network(planner, choice, collection)).reads:
        raise UserError(f"--search_ckpt={source} has no text tower; give a SigLIP, or `none`")
    return found
