"""Starts polytag's server on loopback, and talks to it."""

import contextlib
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass

import urllib3
import uvicorn

from polytag.benchmarks.label_page import LabelPage
from polytag.settings.commands import LABEL, LabelOptions
from polytag.settings.config import Config
from polytag.tagger.inference.opening import open_model
from polytag.tagger.label.session import opened_session
from polytag.tagger.server.app import make_app
from polytag.tagger.server.batching import Batcher
from polytag.tagger.server.labelling import app as labelling_app
from polytag.tagger.server.listening import listening_socket, url_of
from polytag.tagger.server.uploads import Limits
from tests.helpers import ROOT, as_flags


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None

    def get(self, route):
        return urllib3.request("GET", self.url + route, retries=False, timeout=60)

    def tag(self, body=None, query="", **options):
        url = f"{self.url}tag?{query}"
        return urllib3.request("POST", url, body=body, retries=False, timeout=60, **options)

    def connect(self):
        address = urllib3.util.parse_url(self.url)
        return socket.create_connection((address.host, address.port), 60)

    def begin(self, length, first=b""):
        """A connection on which a request has started."""
        connection = self.connect()
        head = f"POST /tag HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + first)
        return connection


@contextlib.contextmanager
def serving(**flags):
    """`polytag serve`, in a process of its own."""
    arguments = [sys.executable, "-m", "polytag", "serve", "--port=0", *as_flags(**flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=ROOT, **pipes) as process:
        try:
            assert (line := process.stdout.readline()), process.stderr.read()
            yield Server(line.split()[-1], process)
        finally:
            process.kill()


def open_export(folder):
    model = open_model(str(folder))
    return model.description, model.runtime


@contextlib.contextmanager
def serving_here(description, network, allowed_hosts=(), **limits):
    """The same application in a thread, for a network that only this process has."""
    limits = Limits(**{"body_bytes": 1 << 25, "pixels": 10**8, "queue": 64} | limits)
    app = make_app(description, Batcher(network, network.batch_size), limits, allowed_hosts)
    with in_a_thread(app) as url:
        yield Server(url)


@contextlib.contextmanager
def in_a_thread(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with listening_socket("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def labelling_here(**flags):
    """`polytag label`, in threads of this process."""
    given = LABEL.check(flags)
    with (
        opened_session(given[Config], given[LabelOptions]) as session,
        in_a_thread(labelling_app.make_app(session, "secret")) as url,
    ):
        yield LabelPage(f"{url}secret/")
