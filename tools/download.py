"""Downloads the pictures of an ML-Images URL list, and writes their list for `polytag convert`.

  polytag download --url_list urls.txt --save_dir PHOTOS --im_list list.txt

Run again, it keeps what it has and tries the rest.
"""

import collections
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from polytag.data_processing.readers.base import Entry
from polytag.data_processing.readers.mlimages_list import read_list
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.sources.downloading import Fetcher, FetchError, file_name
from polytag.support import cli
from polytag.support.console import progress
from polytag.support.errors import UserError
from polytag.support.files import atomic_open, atomic_table, existing_folder
from polytag.support.ownership import Kind, first_lines, table_kind
from polytag.support.parallel import parallel_map
from polytag.support.replacement import replacing

_FAILURES_HEADER = ("url", "reason", "listed_at")
_FAILURES = table_kind("a list of failed downloads", _FAILURES_HEADER, tabs=True)
_LINE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{22}_[\w-]*\.\w+(\t[^\t:]+:[-+.\de]+)*\n")
_LISTING = Kind("a list of downloads", lambda path: all(map(_LINE.fullmatch, first_lines(path))))


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = cli.Definer(values)
    add.text("url_list", "Lines of a URL and its labels.")
    add.text("save_dir", "Where the pictures go.", "images")
    add.text("im_list", "The list to write: file names and labels.", "im_list.txt")
    add.text("failures", "Where failed URLs and their reasons go. Unset: IM_LIST.failures.tsv.")
    add.integer("num_threads", 16, "Downloads at a time.", low=1, high=1024)
    add.integer(
        "timeout", 30, "Seconds for one attempt, with its redirects and its content.", low=1
    )
    add.integer("retries", 3, "Further attempts after a time-out or a busy server.", high=20)
    add.integer("max_bytes", 50_000_000, "The largest picture to accept.", low=1)
    add.text("encoding", "The list's text encoding. Unset: Unicode, or else Windows-1252.")
    cli.parse(values, argv, __doc__, required=["url_list"])

    urls, folder = TextFile(Path(values.url_list), values.encoding), Path(values.save_dir)
    listing = Path(values.im_list)
    failures = Path(values.failures or f"{listing}.failures.tsv")
    if len({path.resolve() for path in (urls.path, listing, failures)}) < 3:
        raise cli.UsageError("--url_list, --im_list and --failures must be three different files")
    total = sum(1 for _ in read_list(urls))  # A bad line is reported before any download.
    if not total:
        raise UserError(f"{urls.path} lists no URLs")
    if folder.exists():
        existing_folder(folder, "--save_dir")
    fetcher = Fetcher(values.timeout, values.retries, values.max_bytes, values.num_threads)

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
    results = parallel_map(download, read_list(urls), values.num_threads, ahead=200)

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
        print(f"{total} listed: " + ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
        if counts["failed"] == total:
            raise UserError(f"every download failed; {failures} gives the reasons")
    print(f"wrote {listing} and {failures}")


if __name__ == "__main__":
    sys.exit(cli.run(main))
