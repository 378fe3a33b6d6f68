"""Writes `transformers/`. Run it with the peers' Python: `make .venv-peers/installed`.

Tiny networks with random weights cover each family's options. For the published models it keeps
every sixteenth value of the feature.
"""

import json
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers as tr

HERE = Path(__file__).with_name("transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 16, "patch_size": 4}
MLP = {"intermediate_size": 24}
TEXT = SMALL | MLP | {"num_hidden_layers": 1, "vocab_size": 40, "max_position_embeddings": 24}
TINY = {
    "vit": lambda: tr.ViTForImageClassification(tr.ViTConfig(**VISION, **MLP, num_labels=3)),
    "dinov2": lambda: tr.Dinov2Model(tr.Dinov2Config(**VISION, mlp_ratio=2)),
    "dinov2_swiglu": lambda: tr.Dinov2Model(
        tr.Dinov2Config(**VISION | {"num_hidden_layers": 1}, use_swiglu_ffn=True)
    ),
    "siglip": lambda: tr.SiglipModel(tr.SiglipConfig(text_config=TEXT, vision_config=VISION | MLP)),
}
PUBLISHED = {
    "facebook/dinov2-small": (112, 224),
    "facebook/dinov2-base": (112,),
    "google/vit-base-patch16-224": (96, 224),
    "google/siglip-base-patch16-224": (96, 224),
    "microsoft/resnet-50": (224,),
}
CAPTIONS = ["a photo of red.", "A photo of Sea-Lion, (young).", "a photo of Straße 17."]


def pixels(size):
    """Already normalised. tests/models/test_transformers.py has the same rule."""
    return np.float32(np.random.RandomState(size).uniform(-1, 1, (1, size, size, 3)))


def feature(model, size):
    images = torch.tensor(pixels(size)).permute(0, 3, 1, 2)
    kind = model.config.model_type
    if kind == "resnet":
        return model(images).pooler_output.ravel()
    if kind == "siglip":
        found = model.vision_model(images, interpolate_pos_encoding=True)
        return torch.cat([found.pooler_output[0], found.last_hidden_state[0].mean(0)])
    more = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    tokens = model.base_model(images, **more).last_hidden_state[0]
    return torch.cat([tokens[0], tokens[1:].mean(0)])


def text_vectors(model, tokenizer):
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(CAPTIONS, padding="max_length", max_length=length, truncation=True).input_ids
    return torch.nn.functional.normalize(model.text_model(torch.tensor(ids)).pooler_output)


def tiny_tokenizer(folder):
    words = "a photo of red green blue sea lion young script 1 17 the quick brown fox jumps"
    with open(folder / "spiece.model", "wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([words]),
            model_writer=stream,
            vocab_size=40,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        )
    return tr.SiglipTokenizer(str(folder / "spiece.model"))


def rounded(values):
    return np.round(np.float64(values), 6).tolist()


@torch.no_grad()
def main():
    torch.manual_seed(0)
    found = {"version": tr.__version__, "captions": CAPTIONS}
    for name, build in TINY.items():
        model = build().eval()
        for value in model.parameters():
            value += 0.2 * torch.randn_like(value)
        model.save_pretrained(HERE / name)
        found[name] = {size: rounded(feature(model, size)) for size in (8, 16, 28)}
        if name == "vit":
            images = torch.tensor(pixels(16)).permute(0, 3, 1, 2)
            found["vit logits"] = rounded(model(images).logits[0])
        if name == "siglip":
            found["siglip texts"] = rounded(text_vectors(model, tiny_tokenizer(HERE / name)))
    for name, sizes in PUBLISHED.items():
        model = tr.AutoModel.from_pretrained(name).eval()
        found[name] = {size: rounded(feature(model, size)[::16]) for size in sizes}
        if "siglip" in name:
            vectors = text_vectors(model, tr.SiglipTokenizer.from_pretrained(name))
            found[f"{name} texts"] = rounded(vectors[:, ::16])
    (HERE / "outputs.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
