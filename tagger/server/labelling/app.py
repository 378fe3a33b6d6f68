"""The labelling page's routes. They only pass requests on to the session."""

import json
from importlib import resources
from pathlib import PurePath
from typing import Annotated, Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, PlainValidator
from starlette.types import ASGIApp

from polytag.data_processing.images.formats import is_jpeg
from polytag.support.errors import UserError
from polytag.tagger.label.actions import Action
from polytag.tagger.label.background import cause_of
from polytag.tagger.label.collection import Unknown
from polytag.tagger.label.label_matrix import MOST_TAGS
from polytag.tagger.label.session import Session
from polytag.tagger.label.views import Query, Tiles
from polytag.tagger.model.label_store import StoreUnavailable
from polytag.tagger.server.labelling.privacy import TokenCheck
from polytag.tagger.server.origins import OriginCheck

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_LONGEST_TEXT = 1000


def _text(value: Any) -> str:
    """A tag that is named after a folder need not be valid Unicode, as pydantic's `str` must."""
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT:
        raise ValueError(f"must be text of at most {_LONGEST_TEXT:,} characters")
    return value


Text = Annotated[str, PlainValidator(_text)]


class Asked(BaseModel):
    tag: Text = ""
    name: Text = ""
    phrase: Text = ""
    like: Text = ""
    photo: Text = ""
    start: int = Field(0, ge=0)
    skipped: list[tuple[Text, Text]] = Field([], max_length=1000)


class Act(BaseModel):
    request: str = Field(min_length=1, max_length=64)
    kind: Literal["confirm", "check", "undo", "add", "rename", "delete", "group", "ungroup"]
    labels: list[tuple[Text, Text, Literal[-1, 0, 1]]] = Field([], max_length=MOST_TAGS)
    tags: list[Text] = Field([], max_length=MOST_TAGS)
    name: Text = ""
    change: int = 0


def _json(content: Any, status: int = 200) -> Response:
    """In ASCII, since a name need not be valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")


def _tiles(found: Tiles) -> Response:
    return _json(found._asdict() | {"tiles": [tile._asdict() for tile in found.tiles]})


def _add_refusals(app: FastAPI) -> None:
    """The page sends an action again after a status from 500 on, and not after a lower one."""

    @app.exception_handler(UserError)
    @app.exception_handler(OSError)
    async def refused(_: Request, error: Exception) -> Response:
        is_passing = isinstance(error, OSError | StoreUnavailable)
        status = 503 if is_passing else 404 if isinstance(error, Unknown) else 409
        return _json({"detail": cause_of(error)}, status)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _json({"detail": f"{'.'.join(map(str, first['loc']))}: {first['msg']}"}, 422)


def make_app(session: Session, token: str) -> ASGIApp:
    """All its paths begin with the `token`."""
    app, views = FastAPI(docs_url=None, redoc_url=None, openapi_url=None), session.views
    folder = resources.files("polytag.tagger.server.labelling").iterdir()
    files = {f.name: f.read_bytes() for f in folder if PurePath(f.name).suffix in _MEDIA_TYPES}
    _add_refusals(app)

    @app.get("/state")
    def state() -> Response:
        return _json(session.state())

    @app.post("/grid")
    def grid(asked: Asked) -> Response:
        query = Query(phrase=asked.phrase.strip(), like=asked.like)
        return _tiles(views.grid(asked.tag, query, asked.skipped))

    @app.post("/suspects")
    def suspects() -> Response:
        return _tiles(views.suspects())

    @app.post("/find")
    def find(asked: Asked) -> Response:
        query = Query(asked.name.strip(), asked.phrase.strip(), asked.like, asked.tag)
        return _tiles(views.find(query, asked.start))

    @app.post("/tags-of")
    def tags_of(asked: Asked) -> Response:
        return _json([each._asdict() for each in views.photo(asked.photo)])

    @app.post("/heatmap")
    def heatmap(asked: Asked) -> Response:
        return _json(views.heatmap(asked.photo, asked.tag).tolist())

    @app.post("/act")
    def act(asked: Act) -> Response:
        return _json({"tags": session.do(Action(**dict(asked)))})

    @app.post("/save")
    def save() -> Response:
        session.background.save()
        return _json({}, 202)

    @app.get("/labels.csv")
    def labels() -> Response:
        headers = {"Content-Disposition": 'attachment; filename="labels.csv"'}
        return Response(session.label_table(), headers=headers, media_type="text/csv")

    @app.get("/photos/{photo}")
    def picture(photo: str, large: bool = False) -> Response:
        data = session.large_photo(photo) if large else session.collection.small(photo)
        return Response(data, media_type="image/jpeg" if is_jpeg(data) else "image/png")

    @app.get("/")
    @app.get("/{name}")
    async def page(name: str = "page.html") -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES[PurePath(name).suffix])

    return OriginCheck(TokenCheck(app, token), is_private=True)
