"""How a run's variables are named. Checkpoints and weights files use the same names."""

from collections.abc import Collection

STEP, OPTIMIZER, AVERAGE = "global_step", "optimizer/", "average/"
RATE_SCALE = OPTIMIZER + "rate_scale"


def model_weights(
    names: Collection[str], training_only: tuple[str, ...] = (), averaged: bool = True
) -> dict[str, str]:
    """Maps each weight of the model to the variable that holds it: its moving average, if any."""
    return {
        name: AVERAGE + name if averaged and AVERAGE + name in names else name
        for name in names
        if not name.startswith((STEP, OPTIMIZER, AVERAGE, *training_only))
    }
