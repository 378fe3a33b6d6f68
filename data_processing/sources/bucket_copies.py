"""Local copies of pictures and annotations that lie in a bucket, which conversion then reads."""

import os
import shutil
from pathlib import Path

import xxhash

from polytag.support.buckets import PARALLEL_REQUESTS, BucketPath, locate
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.files import atomic_open, cache_folder, make_folder
from polytag.support.parallel import parallel_map


def _is_current(source: BucketPath, copy: Path) -> bool:
    return copy.is_file() and (copy.stat().st_size, copy.stat().st_mtime_ns) == source.stat()


def _download(pair: tuple[BucketPath, Path]) -> None:
    source, copy = pair
    with source.open("rb") as remote, atomic_open(copy, "wb", durable=False) as stream:
        shutil.copyfileobj(remote, stream, 32 << 20)
    os.utime(copy, ns=(source.stat().st_mtime_ns,) * 2)


def local_copy(path: str, role: str) -> str:
    """A local path stays as it is. Of a URL, only what has changed since last time is fetched."""
    if not isinstance(source := locate(path), BucketPath):
        return path
    own = cache_folder() / "buckets" / xxhash.xxh3_64_hexdigest(str(source).encode())
    root = own / (source.name or source.bucket)
    copies = {root / each.key[len(source.key) :].lstrip("/"): each for each in source.files_below()}
    if not copies and not source.is_file():
        raise UserError(f"{role} {path} does not exist")
    folders = {folder for copy in copies for folder in copy.parents}  # Consoles store them too.
    copies = {copy: each for copy, each in copies.items() if copy not in folders} or {root: source}
    make_folder(own)
    for gone in [each for each in own.rglob("*") if each.is_file() and each not in copies]:
        gone.unlink()
    todo = [(each, copy) for copy, each in copies.items() if not _is_current(each, copy)]
    if (size := sum(each.stat().st_size for each, _ in todo)) > shutil.disk_usage(own).free:
        raise UserError(
            f"{role} {path}: a copy of its {size / 1e9:.1f} GB does not fit in {own}; set "
            "XDG_CACHE_HOME to a larger disk"
        )
    log.info("%s has a copy in %s; %d files to fetch", source, root, len(todo))
    fetched = parallel_map(_download, todo, PARALLEL_REQUESTS)
    for _ in progress(fetched, total=len(todo), desc="fetching", unit="file"):
        pass
    return str(root)
