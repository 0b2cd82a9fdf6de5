"""The package's logger."""

import logging
import os

from twinkle_mcore.runtime.launcher import local_rank

_FORMAT = logging.Formatter("[%(asctime)s %(levelname)s] %(message)s", "%H:%M:%S")


def get_logger(
    log_file: str | os.PathLike[str] | None = None,
    log_level: int | str | None = None,
    file_mode: str = "w",
    only_local_master: bool = True,
) -> logging.Logger:
    """Return the package's logger. By default only the first rank of each node logs below ERROR."""
    logger = logging.getLogger("twinkle_mcore")
    speaks = not only_local_master or local_rank() == 0
    if not logger.handlers:
        _attach(logger, logging.StreamHandler())
        logger.propagate = False
        logger.setLevel(logging.INFO if speaks else logging.ERROR)
    if speaks and log_level is not None:
        logger.setLevel(log_level)
    elif not only_local_master and logger.level == logging.ERROR:
        logger.setLevel(logging.INFO)
    open_files = [getattr(handler, "baseFilename", None) for handler in logger.handlers]
    if speaks and log_file is not None and os.path.abspath(log_file) not in open_files:
        _attach(logger, logging.FileHandler(log_file, file_mode, encoding="utf-8"))
    return logger


def _attach(logger: logging.Logger, handler: logging.Handler) -> None:
    handler.setFormatter(_FORMAT)
    logger.addHandler(handler)
