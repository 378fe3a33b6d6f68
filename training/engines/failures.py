"""Short messages for the failures that TensorFlow reports at length."""

import contextlib
from collections.abc import Iterable, Iterator

import tensorflow as tf

from polytag.data_processing.records.split import Split
from polytag.support.errors import UserError


@contextlib.contextmanager
def explained_failures(splits: Iterable[Split], across_machines: bool = False) -> Iterator[None]:
    """Turns TensorFlow's reports of bad data, full memory and lost workers into short ones."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        raise UserError(
            "out of memory: lower --batch_size or --image_size, or keep the batch and set "
            "--grad_accum_steps"
        ) from None
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.DataLossError | tf.errors.InvalidArgumentError):
            for split in splits:
                if cause := split.explain_failure(error.message):
                    raise UserError(cause) from None
        if across_machines:
            cause = error.message.strip().splitlines()[-1][:200]
            raise UserError(
                f"a worker failed ({cause}); start all workers again to resume"
            ) from None
        raise
