"""Shoal's debug log, which goes through `logging` under the name `shoal`."""

import logging
import os


def is_debugging() -> bool:
    return os.environ.get("SHOAL_DEBUG", "0") not in ("", "0")


def log_if_debugging() -> None:
    logger = logging.getLogger("shoal")
    if is_debugging() and not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(name)s: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
