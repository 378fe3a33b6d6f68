"""How a run's variables are named. Checkpoints and weights files use the same names."""

from collections.abc import Collection

STEP = "global_step"
HEAD = "logits/"
OPTIMIZER, AVERAGE, MINING = "optimizer/", "average/", "mining/"
POS_COUNT, NEG_COUNT = "loss/pos_count", "loss/neg_count"
RATE_SCALE = OPTIMIZER + "rate_scale"
_TRAINING_ONLY = (STEP, OPTIMIZER, AVERAGE, MINING, "loss/", "vpl/")


def model_weights(names: Collection[str], averaged: bool = True) -> dict[str, str]:
    """Maps each weight of the model to the variable that holds it: its moving average, if any."""
    return {
        name: AVERAGE + name if averaged and AVERAGE + name in names else name
        for name in names
        if not name.startswith(_TRAINING_ONLY)
    }
