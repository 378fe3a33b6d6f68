"""Keeps the page from the machine's other users, who can reach loopback too.

The token is part of every path. A cookie would not do: browsers send it to all of a host's ports.
"""

import secrets

from fastapi import Request
from fastapi.responses import PlainTextResponse, RedirectResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BODY_BYTES = 1 << 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class TokenCheck:
    """Passes a request on to `app` if its path begins with the token, and takes that off."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._prefix = app, f"/{token}"

    def _refusal(self, request: Request) -> Response | None:
        path, headers = request.scope["path"], request.headers
        start, rest = path[: len(self._prefix)], path[len(self._prefix) :]
        if not secrets.compare_digest(start.encode(errors="replace"), self._prefix.encode()):
            return PlainTextResponse(
                "Open the link that `polytag label` printed at its start.", 403
            )
        if not rest:
            return RedirectResponse(f"{self._prefix}/")
        if (
            "transfer-encoding" in headers
            or int(headers.get("content-length", 0)) > MOST_BODY_BYTES
        ):
            return PlainTextResponse(f"A request may have {MOST_BODY_BYTES:,} bytes.", 413)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)({**scope, "root_path": self._prefix}, receive, with_headers)
