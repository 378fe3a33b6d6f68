"""Tags images over HTTP.

  polytag serve --model_dir MODEL_OR_EXPORT
  curl --data-binary @photo.jpg http://127.0.0.1:8000/tag

/ is a page to try it, /health answers when it is ready, and /openapi.json describes the rest.
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import SERVE, ServeOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.extras import needing
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(SERVE, argv, __doc__)
    with needing("serve", "`polytag serve`"):
        from polytag.tagger.server.listening import serve

    serve(given[Config], given[ServeOptions], lambda url: print(f"serving on {url}", flush=True))


if __name__ == "__main__":
    sys.exit(cli.run(main))
