"""Runs `polytag label` in a process of its own, and makes the requests that its page makes."""

import contextlib
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import urllib3

from polytag.benchmarks.harness import ROOT

State = dict[str, Any]


class Refused(RuntimeError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text}")
        self.status = status


@dataclass
class LabelPage:
    link: str
    process: "subprocess.Popen[str] | None" = None

    def fetch(self, route: str, body: Any = None, **options: Any) -> urllib3.BaseHTTPResponse:
        method = "GET" if body is None else "POST"
        url = self.link + route
        return urllib3.request(method, url, json=body, retries=False, timeout=600, **options)

    def _json(self, route: str, body: Any = None) -> Any:
        if (answer := self.fetch(route, body)).status >= 300:
            raise Refused(answer.status, answer.data.decode())
        return answer.json()

    def ask(self, route: str, **body: Any) -> Any:
        return self._json(route, body)

    def act(self, kind: str, **body: Any) -> Any:
        return self._json("act", {"request": uuid.uuid4().hex, "kind": kind} | body)

    def state(self) -> State:
        return self._json("state")

    def wait(
        self, is_done: Callable[[State], Any] = lambda _: True, seconds: float = 3600
    ) -> State:
        """Returns the state, once no job is at work and that `is_done`."""
        deadline = time.monotonic() + seconds
        while (state := self.state())["progress"] or not (state["is_reviewed"] and is_done(state)):
            if state["failures"] or time.monotonic() > deadline:
                raise RuntimeError(f"the page is stuck: {state['failures'] or state['progress']}")
            time.sleep(0.5 if state["progress"] else 0.02)
        return state

    def save(self) -> State:
        self.ask("save")
        return self.wait(lambda state: state["version"] and not state["unsaved"])

    def answer(self, grid: Any, truth: Callable[[str, str], bool]) -> int:
        """Confirms a grid with the true labels, by photo name and tag. Returns the flips."""
        labels = [[t["id"], t["tag"], int(truth(t["name"], t["tag"]))] for t in grid["tiles"]]
        self.act("confirm", labels=labels)
        return sum(t["marked"] != label[2] for t, label in zip(grid["tiles"], labels, strict=True))


@contextlib.contextmanager
def labelling(log: IO[str] | None = None, **flags: Any) -> Iterator[LabelPage]:
    """The process is killed at the end, as it may be at any time."""
    words = [f"--{name}={value}" for name, value in ({"port": 0} | flags).items()]
    command = [sys.executable, "-m", "polytag", "label", "--no_browser", *words]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log, text=True) as own:
        try:
            if not (own.stdout and (line := own.stdout.readline())):
                raise RuntimeError("`polytag label` did not start")
            yield LabelPage(line.split()[-1], own)
        finally:
            own.kill()
