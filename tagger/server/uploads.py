"""Takes an image out of a request, within the server's limits. It only ever reads the body."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from polytag.data_processing.images.decoding import open_photo
from polytag.data_processing.images.formats import TooLarge

_MOST_PIXELS_A_SIDE = 65_535  # JPEG's own limit. Resizing a longer line would take gigabytes.
_FORM_PARTS = 16


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    pixels: int
    queue: int  # The images that are being decoded, wait for the network, or are in it.
    upload_seconds: float = 60.0


def check_size(data: bytes, limits: Limits) -> None:
    """From the header alone. Raises BadImage."""
    width, height = open_photo(data).size
    if width * height > limits.pixels or max(width, height) > _MOST_PIXELS_A_SIDE:
        raise TooLarge(
            f"{width} x {height} pixels; the limit is {limits.pixels:,} in all, and "
            f"{_MOST_PIXELS_A_SIDE:,} a side"
        )


async def _file_in_form(request: Request, body: bytes) -> bytes:
    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    form = Request(request.scope, replay).form(max_files=_FORM_PARTS, max_fields=_FORM_PARTS)
    try:
        async with form as parts:
            files = [part for _, part in parts.multi_items() if isinstance(part, UploadFile)]
            if len(files) != 1:
                raise HTTPException(400, f"the form has {len(files)} files; upload one image")
            return await files[0].read()
    except ValueError as error:
        raise HTTPException(400, f"a malformed form: {error}") from None


class Admission:
    """Bounds the images at work and the bytes in memory. It belongs to one event loop.

    A request takes its place in the queue once its body is there, so slow clients do not fill it.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self.queued, self._bytes = limits, 0, 0

    def _check(self, length: int) -> None:
        limits = self._limits
        if length > limits.body_bytes:
            raise HTTPException(413, f"the body is above the limit of {limits.body_bytes:,} bytes")
        if self.queued >= limits.queue or self._bytes > limits.queue * limits.body_bytes:
            raise HTTPException(503, "the queue is full; try again", {"Retry-After": "1"})

    async def _receive(self, request: Request, body: bytearray) -> None:
        self._check(int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            body += chunk
            self._bytes += len(chunk)
            self._check(len(body))

    @contextlib.asynccontextmanager
    async def image_of(self, request: Request) -> AsyncIterator[bytes]:
        """Holds a place in the queue meanwhile. Raises HTTPException."""
        body, seconds = bytearray(), self._limits.upload_seconds
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(lambda: self._release(len(body), 0))
            try:
                await asyncio.wait_for(self._receive(request, body), seconds)
            except (asyncio.TimeoutError, ClientDisconnect):
                late = f"the body did not arrive within {seconds:g} s"
                raise HTTPException(408, late, {"Connection": "close"}) from None
            self._check(len(body))
            self.queued += 1
            afterwards.callback(self._release, 0, 1)
            is_form = (
                request.headers.get("content-type", "").lower().startswith("multipart/form-data")
            )
            yield await _file_in_form(request, bytes(body)) if is_form else bytes(body)

    def _release(self, size: int, places: int) -> None:
        self._bytes -= size
        self.queued -= places
