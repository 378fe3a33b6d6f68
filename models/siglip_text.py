"""SigLIP's text tower, which turns a caption into a vector beside the image tower's summary."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from polytag.models.backbones import hub_transformers as hub
from polytag.models.context import Context
from polytag.models.transformer_ops import TransformerLayers
from polytag.support.arrays import Arrays

WORDS = "embedding/words"
_PREFIX = "text_model."


@dataclass(frozen=True)
class TextTower:
    hidden_size: int
    blocks: int
    attention_heads: int
    mlp_size: int
    activation: str
    norm_epsilon: float
    vocabulary: int
    tokens: int  # It was trained on texts that are padded to this length, with no mask.
    output_size: int

    @classmethod
    def recognise(cls, tensors: Arrays, hub_config: Any) -> "tuple[TextTower, Arrays] | None":
        rest = {n.removeprefix(_PREFIX): v for n, v in tensors.items() if n.startswith(_PREFIX)}
        if hub_config.get("model_type") != "siglip" or not rest:
            return None
        words = rest.pop("embeddings.token_embedding.weight")
        positions = rest.pop("embeddings.position_embedding.weight")
        tower = cls(
            **hub.encoder_fields(hub_config.get("text_config") or {}, "gelu_pytorch_tanh", 1e-6),
            vocabulary=len(words),
            tokens=len(positions),
            output_size=len(rest["head.bias"]),
        )
        own = {WORDS: words, "embedding/positions": positions}
        return tower, hub.from_hub_names(rest, own)

    def __call__(self, words: tf.Tensor, context: Context) -> tf.Tensor:
        """From rows of `WORDS`, as [texts, tokens, width], to unit vectors."""
        width = self.hidden_size
        layers = TransformerLayers(
            context, self.attention_heads, self.mlp_size, self.activation, self.norm_epsilon
        )
        x = tf.reshape(words + layers.table("embedding/positions", self.tokens, width), [-1, width])
        for block in range(self.blocks):
            x = layers.block(x, f"blocks/{block}", self.tokens)
        last = layers.norm(tf.reshape(x, [-1, self.tokens, width])[:, -1], "norm")
        return tf.math.l2_normalize(layers.dense(last, "head", self.output_size), 1)
