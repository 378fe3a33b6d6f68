"""Runs the labelling page on loopback until a signal ends it."""

import contextlib
import html
import os
import secrets
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator
from pathlib import Path

from polytag.settings.commands import LabelOptions
from polytag.settings.config import Config
from polytag.tagger.label.session import opened_session
from polytag.tagger.server.labelling.app import make_app
from polytag.tagger.server.listening import listening_socket, run_until_signal, url_of


def _has_screen() -> bool:
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())


@contextlib.contextmanager
def _shown_in_browser(link: str) -> Iterator[None]:
    """Other users can read a browser's command line, so that names a private file with the link."""
    with tempfile.TemporaryDirectory(prefix="polytag-") as private:
        page = Path(private, "open.html")
        page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">')
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        yield


def label(config: Config, options: LabelOptions, on_ready: Callable[[str], None]) -> bool:
    """`on_ready` is told the link, which is new at each start. Returns whether all jobs ended."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listening_socket("127.0.0.1", options.port, "--port"))
        session = stack.enter_context(opened_session(config, options))
        link = f"{url_of(listener)}{(token := secrets.token_urlsafe(24))}/"
        if _has_screen() and not options.no_browser:
            stack.enter_context(_shown_in_browser(link))
        run_until_signal(make_app(session, token), listener, lambda: on_ready(link))
    return not session.background.is_at_work
