"""One deadline for all that a thread asks of urllib3.

A socket's time-out starts anew with every byte, so a server could drip its headers or its body for
ever. Here each read is given only the time that is left.
"""

import contextlib
import http.client
import io
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

_thread = threading.local()


@contextlib.contextmanager
def deadline_in(seconds: float) -> Iterator[None]:
    _thread.deadline = time.monotonic() + seconds
    try:
        yield
    finally:
        del _thread.deadline


def seconds_left() -> float:
    """Raises TimeoutError if there are none."""
    if (left := _thread.deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


class _TimedReader(io.RawIOBase):
    def __init__(self, raw: Any, connection: socket.socket) -> None:
        self._raw, self._connection = raw, connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._connection.settimeout(seconds_left())
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_TimedReader(self.fp.detach(), sock))


def with_deadlines(manager: urllib3.PoolManager) -> urllib3.PoolManager:
    """Makes the manager's connections keep the deadline of the thread that uses them."""
    kinds = {
        "http": (urllib3.HTTPConnectionPool, HTTPConnection),
        "https": (urllib3.HTTPSConnectionPool, HTTPSConnection),
    }
    manager.pool_classes_by_scheme = {}
    for scheme, (pool, connection) in kinds.items():
        timed = type(connection.__name__, (connection,), {"response_class": _Response})
        manager.pool_classes_by_scheme[scheme] = type(
            pool.__name__, (pool,), {"ConnectionCls": timed}
        )
    return manager
