import collections
import contextlib
import http.server
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polytag.data_processing.records.examples import png_bytes
from polytag.data_processing.records.split import open_split
from polytag.data_processing.sources.downloading import Fetcher, FetchError, file_name
from tests.helpers import command


@pytest.fixture
def server():
    visits = collections.defaultdict(list)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits[self.path].append(time.monotonic())
            picture = png_bytes(np.full((3, 3, 3), len(self.path), np.uint8))
            status, headers, body = {
                "/busy.jpg": (429, {"Retry-After": "1"}, b"")
                if len(visits[self.path]) == 1
                else (200, {}, picture),
                "/down.jpg": (503, {}, b""),
                "/later.jpg": (503, {"Retry-After": "3600"}, b""),
                "/vague.jpg": (503, {"Retry-After": "soon"}, b""),
                "/gone.jpg": (404, {}, b""),
                "/page.jpg": (200, {}, b"<html>"),
                "/huge.jpg": (200, {}, b"x" * 5000),
                "/moved.jpg": (302, {"Location": "/a/x.jpg"}, b""),
                "/loop.jpg": (302, {"Location": "/loop.jpg"}, b""),
            }.get(self.path, (200, {}, picture))
            if self.path == "/slow_headers.jpg":
                with contextlib.suppress(OSError):
                    for byte in b"HTTP/1.0 404 No\r\nA: " + b"x" * 20:
                        self.wfile.write(bytes([byte]))
                        time.sleep(0.1)
                return
            if self.path == "/slow_loop.jpg":
                time.sleep(0.15)
                status, headers = 302, {"Location": self.path}
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(OSError):
                for _ in range(20 * (self.path == "/drip.jpg")):
                    self.wfile.write(b"x")
                    time.sleep(0.1)
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128  # Past the default of 5, a connection is dropped for a second.

    with Server(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", visits
        running.shutdown()


def test_download_retry_resume_and_convert(server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    base, visits = server
    reasons = {
        "down": "HTTP 503",
        "later": "HTTP 503",
        "vague": "HTTP 503",
        "gone": "HTTP 404",
        "page": "not an image",
        "huge": "larger than",
        "loop": "too many",
    }
    urls = [f"{base}/{name}.jpg" for name in ("a/x", "bb/x", "busy", "moved", *reasons)] + [
        (tmp_path / "own.jpg").as_uri()
    ]
    (tmp_path / "urls.txt").write_text("".join(f"{url}\t{n}:0.9\n" for n, url in enumerate(urls)))
    flags = {
        "url_list": tmp_path / "urls.txt",
        "save_dir": tmp_path / "photos",
        "im_list": tmp_path / "list.txt",
    }
    assert command("download", **flags, retries=1, max_bytes=1000) == 0
    failures = (tmp_path / "list.txt.failures.tsv").read_text().splitlines()[1:]
    for line, reason in zip(failures, [*reasons.values(), "not an http"], strict=True):
        assert line.split("\t")[1].startswith(reason)
    assert np.diff(visits["/busy.jpg"])[0] >= 1
    attempts = {"down": 2, "vague": 2, "later": 1, "gone": 1, "page": 1, "loop": 6}
    assert {name: len(visits[f"/{name}.jpg"]) for name in attempts} == attempts
    assert command("download", **flags, retries=0) == 0 and len(visits["/bb/x.jpg"]) == 1
    assert (
        command(
            "convert",
            images=tmp_path / "photos",
            labels=tmp_path / "list.txt",
            output=tmp_path / "train",
        )
        == 0
    )
    assert open_split(tmp_path / "train").manifest.positives == [1, 1, 1, 1]


@given(st.text())
def test_file_names_are_safe_and_distinct(tail):
    name = file_name(f"http://127.0.0.1/../{tail}")
    assert name.count("/") == 1 and ".." not in name and name.isascii() and len(name) < 100
    assert name != file_name(f"http://127.0.0.1/./{tail}")


def test_cancelling_ends_the_wait_for_a_retry(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fetcher = Fetcher(timeout=5, retries=9, max_bytes=99, connections=1)
    fetcher.cancelled.set()
    with pytest.raises(FetchError, match="HTTP 503"):
        fetcher.fetch(f"{server[0]}/down.jpg")
    assert len(server[1]["/down.jpg"]) == 1


@pytest.mark.parametrize("name", ["drip", "slow_headers", "slow_loop"])
def test_one_deadline_covers_the_body_the_headers_and_redirects(server, monkeypatch, name):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fetcher = Fetcher(timeout=0.5, retries=0, max_bytes=999, connections=1)
    with pytest.raises(FetchError, match="timed out"):
        fetcher.fetch(f"{server[0]}/{name}.jpg")


def test_a_run_in_which_every_download_fails_keeps_the_old_list(server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags = {"url_list": tmp_path / "urls", "save_dir": tmp_path, "im_list": tmp_path / "list"}
    for name, status in (("a/x", 0), ("gone", 1)):
        (tmp_path / "urls").write_text(f"{server[0]}/{name}.jpg\t0:1\n")
        assert command("download", **flags) == status
        assert (tmp_path / "list").read_text().endswith("_x.jpg\t0:1\n")
