"""Runs the web application until a signal ends it."""

import contextlib
import signal
import socket
from typing import Any

import uvicorn

from polytag.support.errors import UserError


def listening_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {host}, port {port}: {cause}; see --host and --port"
        ) from None
    # Its connections inherit that. Without it, each answer's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def run(app: Any, listener: socket.socket) -> None:
    """After SIGTERM or Ctrl-C it takes no new connection, and returns once all are answered."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with contextlib.ExitStack() as afterwards:
        # uvicorn raises the signal again once it is done, which would make that look like a kill.
        for number in (signal.SIGINT, signal.SIGTERM):
            afterwards.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        print(f"serving on {url_of(listener)}", flush=True)
        server.run([listener])
