"""MinIO on loopback, behind a relay that can delay and refuse requests. Tests use it too."""

import contextlib
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import boto3

_INSTALLED = Path(__file__).resolve().parent.parent / ".venv-minio" / "bin"
_KEY, _SECRET = "dummy-key", "dummy-secret"
_REQUEST = re.compile(rb"(GET|PUT|HEAD|POST|DELETE) (\S+) HTTP/1")
_BEARER = re.compile(rb"authorization: Bearer .*\r\n")
_REFUSAL = b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
# The private one wants signed requests. Cloud Storage's XML API is S3's with a token in their
# place, so the open one emulates it, once the relay has taken the token out.
PRIVATE, OPEN = "private", "open"


def minio_program() -> str | None:
    return shutil.which("minio", path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")


@dataclass
class Loopback:
    endpoint: str = ""
    delay: float = 0.0  # Seconds added to each request.
    # Requests that match the pattern get these statuses in turn, until none is left.
    refused: bytes = b""
    refusals: list[int] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)

    def environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": self.endpoint,
            # Should a client ever look for a metadata host, it finds the relay, which notes it.
            **dict.fromkeys(
                ("GCE_METADATA_HOST", "GCE_METADATA_IP"), urlsplit(self.endpoint).netloc
            ),
            "AWS_METADATA_ENDPOINT": self.endpoint,
        }


def _send_back(server: socket.socket, client: socket.socket) -> None:
    """Within the kernel, so that the relay takes little of the cores that are being measured."""
    read, write = os.pipe()
    with contextlib.suppress(OSError), open(read), open(write, "w"):
        while size := os.splice(server.fileno(), write, 1 << 20):
            while size:
                size -= os.splice(read, client.fileno(), size)
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def _relay(state: Loopback, port: int) -> socketserver.ThreadingTCPServer:
    class Connection(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as to:
                for each in (to, self.request):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_send_back, args=(to, self.request), daemon=True).start()
                while data := self.request.recv(1 << 20):
                    if request := _REQUEST.match(data):
                        state.requests.append(unquote(b" ".join(request.groups())))
                        time.sleep(state.delay)
                        if state.refusals and re.search(state.refused, request[0]):
                            self.request.sendall(_REFUSAL % state.refusals.pop())
                            break
                        data = _BEARER.sub(b"", data, 1)
                    to.sendall(data)
                to.shutdown(socket.SHUT_RDWR)

    options = {"daemon_threads": True, "request_queue_size": 256}
    return type("Relay", (socketserver.ThreadingTCPServer,), options)(("127.0.0.1", 0), Connection)


def _make_buckets(port: int, server: "subprocess.Popen[bytes]") -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.05)
    keys = {"aws_access_key_id": _KEY, "aws_secret_access_key": _SECRET}
    client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
    for name in (PRIVATE, OPEN):
        client.create_bucket(Bucket=name)
    everything = [f"arn:aws:s3:::{OPEN}", f"arn:aws:s3:::{OPEN}/*"]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": everything}
    policy = {"Version": "2012-10-17", "Statement": [rule]}
    client.put_bucket_policy(Bucket=OPEN, Policy=json.dumps(policy))


@contextlib.contextmanager
def loopback_buckets(folder: Path) -> Iterator[Loopback]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
    command = [minio_program() or "minio", "server", "--quiet", f"--address=127.0.0.1:{port}"]
    server = subprocess.Popen([*command, folder / "data"], env=os.environ | settings)
    try:
        _make_buckets(port, server)
        with _relay(state := Loopback(), port) as relay:
            state.endpoint = f"http://127.0.0.1:{relay.server_address[1]}"
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            try:
                yield state
            finally:
                relay.shutdown()
    finally:
        server.kill()
        server.wait()
