"""Downloads the pictures of a URL list, and lists those that arrived and those that failed."""

import collections
import re
from dataclasses import dataclass
from pathlib import Path

from polytag.data_processing.readers.base import Entry
from polytag.data_processing.readers.mlimages_list import read_list
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.sources.downloading import Fetcher, FetchError, file_name
from polytag.support.console import progress
from polytag.support.errors import UsageError, UserError
from polytag.support.files import atomic_open, atomic_table, existing_folder
from polytag.support.options import integer, string
from polytag.support.ownership import Kind, first_lines, table_kind
from polytag.support.parallel import parallel_map
from polytag.support.replacement import replacing

_FAILURES_HEADER = ("url", "reason", "listed_at")
_FAILURES = table_kind("a list of failed downloads", _FAILURES_HEADER, tabs=True)
_LINE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{22}_[\w-]*\.\w+(\t[^\t:]+:[-+.\de]+)*\n")
_LISTING = Kind("a list of downloads", lambda path: all(map(_LINE.fullmatch, first_lines(path))))


@dataclass(frozen=True)
class DownloadOptions:
    url_list: str = string("", "Lines of a URL and its labels.")
    save_dir: str = string("images", "Where the pictures go.")
    im_list: str = string("im_list.txt", "The list to write: file names and labels.")
    failures: str = string("", "Where failed URLs and reasons go. Unset: IM_LIST.failures.tsv.")
    num_threads: int = integer(16, "Downloads at a time.", low=1, high=1024)
    timeout: int = integer(30, "Seconds for one attempt, with its redirects and content.", low=1)
    retries: int = integer(3, "Further attempts after a time-out or a busy server.", high=20)
    max_bytes: int = integer(50_000_000, "The largest picture to accept.", low=1)
    encoding: str = string("", "The list's text encoding. Unset: Unicode, or else Windows-1252.")


def download_list(options: DownloadOptions) -> tuple[dict[str, int], Path]:
    """Returns the number of URLs with each outcome, and the list of failures."""
    urls, folder = TextFile(Path(options.url_list), options.encoding), Path(options.save_dir)
    listing = Path(options.im_list)
    failures = Path(options.failures or f"{listing}.failures.tsv")
    if len({path.resolve() for path in (urls.path, listing, failures)}) < 3:
        raise UsageError("--url_list, --im_list and --failures must be three different files")
    total = sum(1 for _ in read_list(urls))  # A bad line is reported before any download.
    if not total:
        raise UserError(f"{urls.path} lists no URLs")
    if folder.exists():
        existing_folder(folder, "--save_dir")
    fetcher = Fetcher(options.timeout, options.retries, options.max_bytes, options.num_threads)

    def download(entry: Entry) -> tuple[Entry, str, str]:
        path = folder / file_name(entry.name)
        if path.exists():  # Only whole, decodable pictures ever get their name.
            return entry, "already there", ""
        try:
            data = fetcher.fetch(entry.name)
        except FetchError as error:
            return entry, "failed", str(error)
        with atomic_open(path, "wb") as stream:
            stream.write(data)
        return entry, "downloaded", ""

    counts = collections.Counter(dict.fromkeys(("downloaded", "already there", "failed"), 0))
    # A long queue keeps the threads busy while the next line in order waits for a slow server.
    results = parallel_map(download, read_list(urls), options.num_threads, ahead=200)

    def write_lists(kept_path: Path, lost_path: Path) -> None:
        lost = atomic_table(lost_path, *_FAILURES_HEADER, tabs=True)
        with atomic_open(kept_path) as kept, lost as write_failure:
            try:
                for entry, outcome, reason in progress(results, total=total, desc="downloading"):
                    counts[outcome] += 1
                    if reason:
                        write_failure(entry.name, reason, entry.where)
                    else:
                        labels = (f"{index}:{value:g}" for index, value in entry.labels)
                        print(file_name(entry.name), *labels, sep="\t", file=kept)
            finally:
                fetcher.cancelled.set()

    with replacing({listing: _LISTING}, [urls.path]) as (kept_path,):
        with replacing({failures: _FAILURES}, [urls.path]) as (lost_path,):
            write_lists(kept_path, lost_path)
        if counts["failed"] == total:
            raise UserError(f"every download failed; {failures} gives the reasons")
    return counts, failures
