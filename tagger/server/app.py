"""The web application of `polytag serve`."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from importlib import resources
from typing import Annotated, Any

import python_multipart  # noqa: F401 (Starlette would miss it only at the first form.)
from fastapi import FastAPI, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from polytag.data_processing.images.formats import BadImage, TooLarge
from polytag.evaluation.familiarity import Familiarity
from polytag.support.console import log
from polytag.tagger.model.description import Description
from polytag.tagger.server.batching import Batcher
from polytag.tagger.server.decoders import Decoders
from polytag.tagger.server.origins import OriginCheck
from polytag.tagger.server.uploads import Admission, Limits

_PAGE = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:",
    "X-Content-Type-Options": "nosniff",
}
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _FILE}, "required": ["image"]}
_BODY = {
    "description": "An image file, by itself or as the one file of a form.",
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": _FORM},
    },
}
_REFUSALS = {
    400: "The body is no image that polytag reads, or a damaged one",
    403: "The Host is not this server's, or another site's page sent the request",
    408: "The body came too slowly",
    413: "The body or the image is too large",
    503: "The queue is full",
}


class Tagged(BaseModel):
    tags: dict[str, float] = Field(description="Each tag's score from 0 to 1, the best first.")
    unfamiliar: float | None = Field(
        None, description="If asked for: the share of training photos that are less unusual."
    )


class Health(BaseModel):
    status: str
    classes: int = Field(description="How many tags the model knows.")
    queued: int = Field(description="The images at work.")


class Refusal(BaseModel):
    detail: str


def _add_page(app: FastAPI, route: str, name: str, media_type: str) -> None:
    content = (resources.files("polytag.tagger.server") / name).read_bytes()

    @app.get(route, include_in_schema=False)
    async def page() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)


def make_app(
    description: Description,
    batcher: Batcher,
    limits: Limits,
    allowed_hosts: Sequence[str] = (),
    familiarity: Callable[[], Familiarity | None] = lambda: None,
) -> FastAPI:
    admission, decoders = Admission(limits), Decoders(description, limits.pixels)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(decoders), contextlib.closing(batcher):
            yield

    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="polytag", version="1", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_middleware(OriginCheck, allowed=allowed_hosts)
    refusals: dict[Any, Any] = {
        status: {"model": Refusal, "description": cause} for status, cause in _REFUSALS.items()
    }

    @app.post(
        "/tag", response_model=Tagged, responses=refusals, openapi_extra={"requestBody": _BODY}
    )
    async def tag(
        request: Request,
        top_k: Annotated[int | None, Query(ge=1, description="List this many.")] = None,
        threshold: Annotated[
            float | None, Query(ge=0, le=1, description="List those that score this; 0 lists all.")
        ] = None,
        unfamiliar: Annotated[
            bool, Query(description="Also say how unlike the training photos it is.")
        ] = False,
    ) -> Response:
        """Tags an image. By default a tag is listed if it reaches its tuned threshold."""
        async with admission.image_of(request) as file:
            known = await asyncio.to_thread(familiarity) if unfamiliar else None
            if unfamiliar and not known:
                raise HTTPException(400, "this model cannot tell which photos are unfamiliar")
            try:
                pixels = await decoders.model_input(file)
            except BadImage as error:
                raise HTTPException(
                    413 if isinstance(error, TooLarge) else 400, str(error)
                ) from None
            try:
                found = await asyncio.wrap_future(batcher.submit(pixels))
            except Exception as error:  # Left to uvicorn, it would also close the connection.
                log.error("the model failed: %s", error)
                raise HTTPException(500, "the model failed; see the server's log") from None
        answer: dict[str, Any] = {"tags": description.tags(found.scores, top_k, threshold)[0]}
        if known:
            answer["unfamiliar"] = round(known.unfamiliar(found.features).item(), 4)
        # In ASCII, since a class that is named after a folder need not be valid Unicode.
        return Response(json.dumps(answer), media_type="application/json")

    @app.get("/health")
    async def health() -> Health:
        """Answers once the model is loaded, however busy it is."""
        return Health(status="ok", classes=len(description.classes.names), queued=admission.queued)

    for route, (name, media_type) in _PAGE.items():
        _add_page(app, route, name, media_type)
    return app
