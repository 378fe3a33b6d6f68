"""Runs the web application until a signal ends it."""

import contextlib
import signal
import socket
from collections.abc import Callable

import numpy as np
import uvicorn
from starlette.types import ASGIApp

from polytag.settings.commands import ServeOptions
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.process import return_large_blocks
from polytag.tagger.inference.opening import open_model
from polytag.tagger.server.app import make_app
from polytag.tagger.server.batching import Batcher
from polytag.tagger.server.uploads import Limits


def listening_socket(host: str, port: int, flags: str = "--host and --port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(f"cannot listen on {host}, port {port}: {cause}; see {flags}") from None
    # Its connections inherit that. Without it, each answer's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def run_until_signal(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """After SIGTERM or Ctrl-C it takes no new connection, and returns once all are answered."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with contextlib.ExitStack() as stack:
        # uvicorn raises the signal again once it is done, which would make that look like a kill.
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        on_ready()
        server.run([listener])


def serve(config: Config, options: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """Runs until a signal ends it. `on_ready` is told the server's URL."""
    model = open_model(config.model_dir, config)
    description, runtime = model.description, model.runtime
    size, channels = description.preprocessing.size, description.preprocessing.channels
    # The first run is slow, and shows a model that cannot work before any client meets it.
    description.tags(runtime(np.zeros((1, size, size, channels), np.uint8)).scores)
    return_large_blocks()
    limits = Limits(options.max_body_mb << 20, options.max_megapixels * 10**6, options.max_queue)
    with listening_socket(options.host, options.port) as listener:
        if not listener.getsockname()[0].startswith(("127.", "::1")):
            log.warning("whoever can reach this machine can use the model: there is no password")
        batcher = Batcher(runtime, config.batch_size or runtime.batch_size)
        hosts = options.allowed_hosts.split(",")
        app = make_app(description, batcher, limits, hosts, lambda: model.familiarity)
        run_until_signal(app, listener, lambda: on_ready(url_of(listener)))
