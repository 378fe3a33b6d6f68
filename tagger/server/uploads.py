"""Takes an image out of a request, within the server's limits. It only ever reads the body."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import IO

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

_FORM_PARTS = 16
_IN_MEMORY_BYTES = 1 << 20  # A larger body waits in a temporary file, as a form's parts do.


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    pixels: int
    queue: int  # The images that are being decoded, wait for the network, or are in it.
    upload_seconds: float = 60.0


async def _file_in(request: Request, afterwards: contextlib.AsyncExitStack) -> IO[bytes]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        body = afterwards.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))  # noqa: SIM115
        async for chunk in request.stream():
            body.write(chunk)
        return body
    try:
        form = request.form(max_files=_FORM_PARTS, max_fields=_FORM_PARTS, max_part_size=1 << 16)
        parts = await afterwards.enter_async_context(form)
    except ValueError as error:
        raise HTTPException(400, f"a malformed form: {error}") from None
    files = [part for _, part in parts.multi_items() if isinstance(part, UploadFile)]
    if len(files) != 1:
        raise HTTPException(400, f"the form has {len(files)} files; upload one image")
    return files[0].file


class Admission:
    """Bounds the images at work and the bytes that wait. It belongs to one event loop.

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

    @contextlib.asynccontextmanager
    async def image_of(self, request: Request) -> AsyncIterator[IO[bytes]]:
        """Holds a place in the queue meanwhile. Raises HTTPException."""
        length, seconds = 0, self._limits.upload_seconds

        async def counted() -> Message:
            nonlocal length
            size = len((message := await request.receive()).get("body", b""))
            length, self._bytes = length + size, self._bytes + size
            self._check(length)
            return message

        async with contextlib.AsyncExitStack() as afterwards:
            afterwards.callback(lambda: self._release(length, 0))
            self._check(int(request.headers.get("content-length", 0)))
            try:
                arrival = _file_in(Request(request.scope, counted), afterwards)
                file = await asyncio.wait_for(arrival, seconds)
            except (asyncio.TimeoutError, ClientDisconnect):
                late = f"the body did not arrive within {seconds:g} s"
                raise HTTPException(408, late, {"Connection": "close"}) from None
            except OSError as error:
                raise HTTPException(503, f"cannot keep the body: {error.strerror}") from None
            self._check(length)
            self.queued += 1
            afterwards.callback(self._release, 0, 1)
            yield file

    def _release(self, size: int, places: int) -> None:
        self._bytes -= size
        self.queued -= places
