"""Takes back all keywords that `predict --xmp` has written, and keeps everything else.

  polytag remove_guesses --images PHOTOS

A sidecar that held nothing else is deleted. Guesses that you deleted yourself stay known as wrong.
"""

import sys
from collections.abc import Sequence

from polytag.data_processing.keywords.photo_keywords import remove_guesses
from polytag.settings.commands import REMOVE_GUESSES, LibraryOptions
from polytag.support import cli
from polytag.support.files import existing_folder
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    images = parse(REMOVE_GUESSES, argv, __doc__)[LibraryOptions].images
    counts = remove_guesses(existing_folder(images, "--images"))
    print(
        f"removed {counts['removed']:,} guesses from {counts['changed']:,} sidecars",
        file=sys.stderr,
    )


if __name__ == "__main__":
    sys.exit(cli.run(main))
