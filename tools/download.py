"""Downloads the pictures of an ML-Images URL list, and writes their list for `polytag convert`.

  polytag download --url_list urls.txt --save_dir PHOTOS --im_list list.txt

Run again, it keeps what it has and tries the rest.
"""

import sys
from collections.abc import Sequence

from polytag.data_processing.sources.url_lists import DownloadOptions, download_list
from polytag.settings.command_flags import CommandFlags
from polytag.support import cli
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(CommandFlags([DownloadOptions], required=["url_list"]), argv, __doc__)
    counts, failures = download_list(options := given[DownloadOptions])
    print(f"{sum(counts.values())} listed:", ", ".join(f"{n} {how}" for how, n in counts.items()))
    print(f"wrote {options.im_list} and {failures}")


if __name__ == "__main__":
    sys.exit(cli.run(main))
