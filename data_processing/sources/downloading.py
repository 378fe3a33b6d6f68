"""Downloads one picture, within bounds on time, size and retries."""

import contextlib
import hashlib
import re
import threading
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import urllib3
from urllib3 import exceptions

from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.formats import ENDINGS, BadImage
from polytag.data_processing.sources.http_deadline import deadline_in, seconds_left, with_deadlines

_REDIRECTS, _LONGEST_WAIT = 5, 120
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_REASONS = {
    exceptions.NewConnectionError: "cannot connect",
    exceptions.TimeoutError: "timed out",
    TimeoutError: "timed out",
}


class FetchError(Exception):
    """The reason why a URL gave no picture."""


def file_name(url: str) -> str:
    """A safe relative path that no other URL gets, in one of 256 sub-folders."""
    digest = hashlib.sha256(url.encode()).hexdigest()
    last = PurePosixPath(re.split("[?#]", url)[0].rpartition("/")[2])
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", last.stem)[:60]
    ending = last.suffix.lower() if last.suffix.lower() in ENDINGS else ".jpg"
    return f"{digest[:2]}/{digest[2:24]}_{stem}{ending}"


@dataclass
class Fetcher:
    timeout: float
    retries: int
    max_bytes: int
    connections: int

    def __post_init__(self) -> None:
        options: dict[str, Any] = {
            "maxsize": self.connections,
            "headers": {"User-Agent": "polytag"},
        }
        self._direct = with_deadlines(urllib3.PoolManager(**options))
        self._proxies = {
            scheme: with_deadlines(
                urllib3.ProxyManager(proxy if "://" in proxy else f"http://{proxy}", **options)
            )
            for scheme, proxy in urllib.request.getproxies().items()
            if scheme in ("http", "https") and not proxy.startswith("socks")
        }
        self.cancelled = threading.Event()

    def _request(self, url: str) -> Any:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise FetchError("not an http or https URL")
        pool = self._proxies.get(parts.scheme, self._direct)
        if urllib.request.proxy_bypass(parts.hostname):
            pool = self._direct
        return pool.request(
            "GET", url, timeout=seconds_left(), retries=False, redirect=False, preload_content=False
        )

    def _body(self, response: Any) -> bytes:
        too_large = FetchError(f"larger than {self.max_bytes} bytes")
        if (response.length_remaining or 0) > self.max_bytes:
            raise too_large
        body = bytearray()
        while chunk := response.read1(1 << 16):
            body += chunk
            if len(body) > self.max_bytes:
                raise too_large
        response.release_conn()
        return bytes(body)

    def _follow(self, url: str) -> tuple[Any, bytes]:
        """The final response, and its body if it is a success. No other body is ever read."""
        for _ in range(_REDIRECTS + 1):
            response = self._request(url)
            try:
                if not (target := response.get_redirect_location()):
                    return response, self._body(response) if response.status == 200 else b""
            finally:
                if response.connection:
                    response.close()
                    response.release_conn()
            url = urllib.parse.urljoin(url, target)
        raise FetchError("too many redirects")

    def fetch(self, url: str) -> bytes:
        """Returns bytes that decode as a picture. Raises FetchError."""
        # Stepped by hand, since a pool would neither retry a streamed body nor wake on Ctrl-C.
        retry = urllib3.Retry(
            self.retries, status_forcelist=_WORTH_RETRYING, backoff_factor=0.5, backoff_max=30
        )
        while True:
            wait = 0.0
            try:
                with deadline_in(self.timeout):
                    response, data = self._follow(url)
                if response.status == 200:
                    clean_image(data)
                    return data
                failure = FetchError(f"HTTP {response.status}")
                with contextlib.suppress(exceptions.InvalidHeader):
                    wait = retry.get_retry_after(response) or 0
                if not retry.is_retry("GET", response.status) or wait > _LONGEST_WAIT:
                    raise failure
            except ValueError as error:
                raise FetchError(
                    error if isinstance(error, BadImage) else "not a valid URL"
                ) from None
            except (exceptions.HTTPError, OSError) as error:
                named = (text for kind, text in _REASONS.items() if isinstance(error, kind))
                failure = FetchError(next(named, f"connection failed ({type(error).__name__})"))
            try:
                retry = retry.increment("GET", url)
            except exceptions.MaxRetryError:
                raise failure from None
            if self.cancelled.wait(max(wait, retry.get_backoff_time())):
                raise failure
