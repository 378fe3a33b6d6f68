"""Tags images over HTTP.

  polytag serve --model_dir MODEL_OR_EXPORT
  curl --data-binary @photo.jpg http://127.0.0.1:8000/tag

/ is a page to try it, /health answers when it is ready, and /openapi.json describes the rest.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polytag.support import cli
from polytag.support.console import log
from polytag.support.extras import needing
from polytag.support.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from polytag.tagger.inference.opening import export_folder, open_export
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.model.description import Description
from polytag.tagger.server.batching import Batcher
from polytag.tools.model_command import DEVICE_FLAGS, Command


def _opened(command: Command) -> tuple[Description, Runtime]:
    config = command.config
    if folder := export_folder(Path(config.model_dir).expanduser()):
        if fixed := sorted(config.given - {"mode", "model_dir", "batch_size"}):
            raise cli.UsageError(f"--{fixed[0]} is for a model folder, and {folder} is an export")
        return open_export(folder)
    model = command.load()
    from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime, description_of

    return description_of(model), TensorFlowRuntime(model, config.model_dir, command.devices.names)


def main(argv: Sequence[str]) -> None:
    command = Command(*DEVICE_FLAGS, "prior_adjust")
    add, values = command.add, command.values
    values["model_dir"].help = "A model folder, or an ONNX or LiteRT export."
    values["batch_size"].help = "The most images that run together. Unset: what suits the runtime."
    add.text("host", "The address to listen on. 0.0.0.0 opens it to other machines.", "127.0.0.1")
    add.integer("port", 8000, "0 takes any free one.", high=65535)
    add.integer("max_body_mb", 32, "A larger body gets 413.", 1, MAX_IMAGE_BYTES >> 20)
    add.integer("max_megapixels", 80, "A larger image gets 413.", 1, MAX_PIXELS // 10**6)
    add.integer("max_queue", 64, "With this many images at work, a request gets 503.", low=1)
    config = command.parse(argv, __doc__)
    if not values.host:
        raise cli.UsageError("--host is empty; 0.0.0.0 listens on every address")
    with needing("serve", "`polytag serve`"):
        from polytag.tagger.server import app
        from polytag.tagger.server import listening as server
        from polytag.tagger.server.uploads import Limits

    description, network = _opened(command)
    size, channels = description.preprocessing.size, description.preprocessing.channels
    # The first run is slow, and shows a model that cannot work before any client meets it.
    description.tags(network(np.zeros((1, size, size, channels), np.uint8))[0])
    limits = Limits(values.max_body_mb << 20, values.max_megapixels * 10**6, values.max_queue)
    with server.listening_socket(values.host, values.port) as listener:
        if not listener.getsockname()[0].startswith(("127.", "::1")):
            log.warning("whoever can reach this machine can use the model: there is no password")
        batcher = Batcher(network, config.batch_size or network.batch_size)
        server.run(app.make_app(description, batcher, limits), listener)


if __name__ == "__main__":
    sys.exit(cli.run(main))
