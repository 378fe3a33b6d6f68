"""Class names as vectors of SigLIP's text tower. Only making a model needs them, not using it."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import tensorflow as tf

from polytag.data_processing.records.fingerprints import fingerprint
from polytag.models.context import Context
from polytag.models.heads.examples import NameVectors
from polytag.models.siglip_text import WORDS, TextTower
from polytag.support.arrays import digest_of
from polytag.support.console import progress
from polytag.support.errors import UserError
from polytag.support.vector_cache import VectorCache
from polytag.tagger.model import hub
from polytag.training.engines.devices import Devices
from polytag.training.engines.predictor import Predictor
from polytag.training.step.model_fn import ModelFn, Params, StepSpec
from polytag.training.weights_file import read_weights

TOKENIZERS = "spiece.model", "tokenizer.model"  # SigLIP's, and Gemma's, which SigLIP 2 takes.
_TEXTS_AT_A_TIME = 32
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def caption(name: str) -> str:
    """The tokenizer drops punctuation, which would run the words of `sea_lion` together."""
    return f"a photo of {re.sub(r'[-_/|:;,.]+', ' ', name)}."


@dataclass
class _Reader(ModelFn):
    tower: TextTower

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        return StepSpec(self.tower(features, Context(params.variable)))


class TextEncoder:
    """`weights` is a SigLIP model's safetensors file, and `tokenizer` one of `TOKENIZERS`."""

    def __init__(self, weights: Path, tokenizer: Path) -> None:
        tensors, self._is_gemmas = read_weights(weights), tokenizer.name == TOKENIZERS[1]
        try:
            if not (found := TextTower.recognise(tensors, hub.read_config(weights))):
                raise ValueError("it has no text tower")
            self._tower, self._weights = found
            self._scale = float(np.exp(tensors["logit_scale"].item()))
            self._bias = float(tensors["logit_bias"].item())
            model = tokenizer.read_bytes()
            self._tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model)
        except (LookupError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{weights} and its {tokenizer.name} cannot read names: {error}"
            ) from None
        self._cache = VectorCache((self._tower, digest_of(self._weights)), self._tower.output_size)
        # This table is most of the tower, so only the rows in use go to the device.
        self._words = self._weights.pop(WORDS)
        self._predictor: Predictor | None = None
        self.width = self._tower.output_size

    def _ids(self, text: str) -> list[int]:
        """SigLIP pads with the end-of-text token, and SigLIP 2 with its own."""
        plain, end = (
            " ".join(text.lower().translate(_NO_PUNCTUATION).split()),
            self._tokenizer.eos_id(),
        )
        ids = [
            *self._tokenizer.encode(plain.encode(errors="replace"))[: self._tower.tokens - 1],
            end,
        ]
        padding = self._tokenizer.pad_id() if self._is_gemmas else end
        return ids + [padding] * (self._tower.tokens - len(ids))

    def _run(self, batches: list[np.ndarray], devices: Devices) -> Iterator[dict[str, Any]]:
        """The weights move to the device, and stay there for the next call."""
        if batches:
            weights, self._weights = self._weights, {}
            self._predictor = self._predictor or Predictor(_Reader(self._tower), devices)
            spec = tf.TensorSpec([None, self._tower.tokens, self._tower.hidden_size], tf.float32)
            words = ((self._words[ids].astype(np.float32),) for ids in batches)
            yield from self._predictor.run(weights, words, (spec,))

    def warm_up(self, devices: Devices) -> None:
        """Spares the first new text the seconds that loading the tower takes."""
        if not self._predictor:
            list(self._run([np.array([self._ids("")])], devices))

    def vectors(self, texts: Sequence[str], devices: Devices) -> np.ndarray:
        """Returns a unit vector for each text."""
        ids = np.array([self._ids(text) for text in texts], np.int32)
        keys = np.array([fingerprint(row.tobytes()) for row in ids], np.uint64)
        cache = self._cache
        missing = np.flatnonzero(~cache.read(keys)[1])
        parts = [
            missing[at : at + _TEXTS_AT_A_TIME] for at in range(0, len(missing), _TEXTS_AT_A_TIME)
        ]
        outputs = self._run([ids[part] for part in parts], devices)
        with progress(total=len(missing), desc="class names", unit="name") as bar:
            for part, batch in zip(parts, outputs, strict=True):
                cache.add(keys[part], batch["predictions"])
                bar.update(len(part))
        return cache.read(keys)[0]

    def of_names(self, names: Sequence[str], devices: Devices) -> NameVectors:
        vectors = self.vectors([caption(name) for name in names], devices)
        return NameVectors(self._scale * vectors.T, self._bias)
