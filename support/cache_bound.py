"""Keeps the vector caches within their size. What no model uses goes first, and then the oldest.

A model claims its rows in a file beside the caches, which counts for as long as the model exists.
"""

import contextlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import atomic_open
from polytag.support.vector_cache import caches_folder, opened_cache

LIMIT_VARIABLE, _USUAL_GIGABYTES = "POLYTAG_CACHE_GB", "10"
_OWNER = "owner"
Claim = dict[str, np.ndarray]  # Keys, by the name of their cache.


def cache_limit() -> float:
    """Returns the bytes that all caches together may take."""
    text = os.environ.get(LIMIT_VARIABLE) or _USUAL_GIGABYTES
    with contextlib.suppress(ValueError):
        if (gigabytes := float(text)) >= 0:
            return 1e9 * gigabytes
    raise UserError(f"{LIMIT_VARIABLE}={text} must be a number of gigabytes, such as 2.5")


def _claim_file(owner: Path) -> Path:
    return caches_folder() / f"{xxhash.xxh3_64_hexdigest(os.fsencode(owner.resolve()))}.claim"


def claim_rows(owner: Path, keys: Mapping[Path, np.ndarray]) -> None:
    """Replaces the claim of the file `owner`. `keys` are by the path of their cache."""
    arrays: dict[str, Any] = {path.name: own for path, own in keys.items()}
    arrays[_OWNER] = np.array(str(owner.resolve()))
    with contextlib.suppress(OSError), atomic_open(_claim_file(owner), "wb", durable=False) as file:
        np.savez(file, **arrays)


def _claims() -> dict[Path, Claim]:
    """Returns them from the oldest to the newest, and removes those of models that are gone."""
    found = {}
    for path in sorted(caches_folder().glob("*.claim"), key=os.path.getmtime):
        with contextlib.suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile):
            with np.load(path) as stored:
                claim = dict(stored)
            if os.path.exists(str(claim.pop(_OWNER))):
                found[path] = claim
                continue
        path.unlink(missing_ok=True)
    return found


def _keep_only(cache: Path, claims: list[Claim]) -> None:
    if not (parts := [claim[cache.name] for claim in claims if cache.name in claim]):
        cache.unlink(missing_ok=True)
        return
    with opened_cache(cache) as db:
        db.execute("CREATE TEMP TABLE kept (key INTEGER PRIMARY KEY)")
        keys = np.unique(np.concatenate(parts)).astype(np.int64)
        db.executemany("INSERT INTO kept VALUES (?)", ((int(key),) for key in keys))
        if db.execute("DELETE FROM rows WHERE key NOT IN kept").rowcount:
            db.commit()
            db.execute("VACUUM")


def _trim(limit: float, spared: Path | None) -> None:
    def caches() -> list[Path]:
        return sorted(caches_folder().glob("*.sqlite"), key=os.path.getmtime)

    def fits() -> bool:
        return sum(map(os.path.getsize, caches())) <= limit

    if fits():
        return
    log.info("trimming the feature cache to %g GB, which %s sets", limit / 1e9, LIMIT_VARIABLE)
    claims = _claims()
    spared = spared or next(reversed(claims), None)
    for dropped in [None, *(path for path in claims if path != spared)]:
        touched = claims.pop(dropped) if dropped else None
        for cache in (each for each in caches() if touched is None or each.name in touched):
            _keep_only(cache, list(claims.values()))
            if fits():
                return


def trim_cache(sparing: Path | None = None) -> None:
    """The rows that the file `sparing` has claimed stay, or else those of the newest claim."""
    try:
        _trim(cache_limit(), sparing and _claim_file(sparing))
    except (UserError, OSError) as error:
        log.warning("the feature cache was not trimmed: %s", error)
