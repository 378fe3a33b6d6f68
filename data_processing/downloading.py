"""Downloads one picture, within bounds on time, size and retries."""

import email.utils
import hashlib
import re
import threading
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import urllib3

from polytag.data_processing.image_files import ENDINGS, BadImage, clean_image

_REDIRECTS, _LONGEST_WAIT = 5, 120
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class FetchError(Exception):
    """`wait` is None if trying again is pointless, else the seconds that the server asked for."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


def file_name(url: str) -> str:
    """A safe relative path that no other URL gets, in one of 256 sub-folders."""
    digest = hashlib.sha256(url.encode()).hexdigest()
    last = PurePosixPath(re.split("[?#]", url)[0].rpartition("/")[2])
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", last.stem)[:60]
    ending = last.suffix.lower() if last.suffix.lower() in ENDINGS else ".jpg"
    return f"{digest[:2]}/{digest[2:24]}_{stem}{ending}"


def _seconds_to_wait(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (TypeError, ValueError):
        return 0.0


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
        self._direct = urllib3.PoolManager(**options)
        self._proxies = {
            scheme: urllib3.ProxyManager(proxy if "://" in proxy else f"http://{proxy}", **options)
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
            "GET", url, timeout=self.timeout, retries=False, redirect=False, preload_content=False
        )

    def _body(self, response: Any) -> bytes:
        too_large = FetchError(f"larger than {self.max_bytes} bytes")
        if (response.length_remaining or 0) > self.max_bytes:
            raise too_large
        # The socket's time-out alone would let a server drip bytes for ever.
        body, deadline = bytearray(), time.monotonic() + self.timeout
        while chunk := response.read1(1 << 16):
            body += chunk
            if len(body) > self.max_bytes:
                raise too_large
            if time.monotonic() > deadline:
                raise FetchError("timed out", 0)
        response.release_conn()
        return bytes(body)

    def _attempt(self, url: str) -> bytes:
        try:
            for _ in range(_REDIRECTS + 1):
                response = self._request(url)
                try:
                    if response.status == 200:
                        return self._body(response)
                    if not (target := response.get_redirect_location()):
                        wait = _seconds_to_wait(response.headers.get("Retry-After", ""))
                        again = response.status in _WORTH_RETRYING
                        raise FetchError(f"HTTP {response.status}", wait if again else None)
                    url = urllib.parse.urljoin(url, target)
                finally:
                    if response.connection:
                        response.close()
                        response.release_conn()
        except ValueError:
            raise FetchError("not a valid URL") from None
        except urllib3.exceptions.NewConnectionError:
            raise FetchError("cannot connect", 0) from None
        except urllib3.exceptions.TimeoutError:
            raise FetchError("timed out", 0) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise FetchError(f"connection failed ({type(error).__name__})", 0) from None
        raise FetchError("too many redirects")

    def fetch(self, url: str) -> bytes:
        """Returns bytes that decode as a picture. Raises FetchError."""
        attempt = 0
        while True:
            try:
                data = self._attempt(url)
                clean_image(data)
                return data
            except BadImage as error:
                raise FetchError(str(error)) from None
            except FetchError as error:
                if error.wait is None or error.wait > _LONGEST_WAIT or attempt == self.retries:
                    raise
                if self.cancelled.wait(max(error.wait, min(0.5 * 2**attempt, 30))):
                    raise
            attempt += 1
