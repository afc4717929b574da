"""Says what long work is doing. The command line shows it; an application can listen to this logger."""

import logging

logger = logging.getLogger("accelc.progress")


def step(doing: str) -> None:
    logger.info(doing)
