"""Keeps other sites' pages from using the server through their visitor's browser.

A page can post to any address. It can also point its own name at loopback and then read the
answers (DNS rebinding), but the browser still sends that name as the Host.
"""

import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def _name(authority: str) -> str:
    """Returns the host of a Host header or of a URL, or "" if it has none."""
    try:
        return (urlsplit(f"//{authority.split('://')[-1].strip()}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


class OriginCheck:
    """Answers a foreign request in place of `app`. `allowed` are further names of this server.

    If it `is_private`, another site may only link to it, and not even show one of its pictures.
    """

    def __init__(self, app: ASGIApp, allowed: Iterable[str] = (), is_private: bool = False) -> None:
        self._app, self._allowed = app, set(map(_name, allowed)) - {""}
        self._is_private = is_private
        self._own = {"localhost", socket.gethostname().lower(), *self._allowed}

    def _is_foreign_host(self, request: Request) -> bool:
        """Other machines may know this one by any name, unless the names are given."""
        name, reached = _name(request.headers.get("host", "localhost")), request.scope["server"][0]
        is_checked = self._allowed or getattr(_address(reached), "is_loopback", True)
        is_own = name in self._own or name.endswith(".localhost") or _address(name)
        return bool(is_checked and not is_own)

    def _is_cross_site(self, request: Request) -> bool:
        """Only browsers send these headers, and a page cannot set them."""
        origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
        if origin and _name(origin) in self._allowed:
            return False
        if site:
            return site not in ("same-origin", "none")
        return origin is not None and origin.partition("://")[2] != request.headers.get("host")

    def _refusal(self, request: Request) -> str:
        """Returns why the request is refused, or ""."""
        if self._is_private:
            is_link = (
                request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
            )
            is_foreign = self._is_foreign_host(request) or (
                self._is_cross_site(request) and not is_link
            )
            return "this server answers only its own page" if is_foreign else ""
        if self._is_foreign_host(request):
            return "that Host is not this server's; --allowed_hosts names others"
        if request.method == "POST" and self._is_cross_site(request):
            return "another site's page may not post here; --allowed_hosts names those that may"
        return ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cause = self._refusal(Request(scope)) if scope["type"] == "http" else ""
        await (JSONResponse({"detail": cause}, 403) if cause else self._app)(scope, receive, send)
