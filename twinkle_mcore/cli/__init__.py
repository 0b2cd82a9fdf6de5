"""The `twinkle-mcore` command."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import CycloptsError

from twinkle_mcore.cli import commands
from twinkle_mcore.cli.app import app
from twinkle_mcore.runtime import launcher, watchdog

for _command in pkgutil.iter_modules(commands.__path__):
    importlib.import_module(f"{commands.__name__}.{_command.name}")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _fail(error, status=2)
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("TWINKLE_MCORE_TRACEBACK"):
            raise
        _fail(error, status=1)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
    if launcher.world_size() > 1:
        watchdog.announce_failure(error)
        os._exit(status)  # an orderly shutdown could wait for ranks that are waiting for this one
    sys.exit(status)
