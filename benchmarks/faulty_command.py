"""Runs a command with a narrow network, and with a fault at its Nth change to the working folder.

python -m benchmarks.faulty_command none|kill|full N BYTES COMMAND [FLAGS]

`full` lets no file grow past BYTES from then on. The last line printed counts the changes.
"""

import itertools
import os
import resource
import signal
import sys
from typing import Any

import polytag  # noqa: F401
from polytag.support.process import load_tensorflow
from polytag.tagger.model.label_store import LabelStore
from polytag.tools.commands import dispatch

_STORED = "polytag.insert"  # SQLite's writes raise no audit event of their own.


def main(fault: str, moment: str, size: str, *arguments: str) -> int:
    changes = itertools.count()

    def watch(event: str, details: tuple[Any, ...]) -> None:
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in ("os.rename", "os.remove", "os.link", _STORED)) or isinstance(
            details[0], int
        ):
            return
        inside = os.path.abspath(os.fsdecode(details[0])).startswith(os.getcwd())
        if inside and next(changes) == int(moment):
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))

    if arguments[0] not in ("convert", "revert"):
        load_tensorflow()
        from polytag.models.backbones import resnet

        resnet.FIRST_WIDTH, resnet.BLOCKS[18] = 16, (1, 1, 1, 1)
    insert = LabelStore.insert

    def audited(store: LabelStore, *row: Any) -> int:
        sys.audit(_STORED, store.path)
        return insert(store, *row)

    LabelStore.insert = audited  # type: ignore[assignment, method-assign]
    sys.addaudithook(watch)
    status = dispatch(arguments, "")
    print(next(changes))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
