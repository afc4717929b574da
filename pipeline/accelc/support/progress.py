"""Says what long work is doing. The command line shows it; an application can listen to this logger."""

import logging

logger = logging.getLogger("accelc.progress")
_last = ""


def step(doing: str) -> None:
    """A step that is still under way is not told again, so a loop may call this as often as it likes."""
    global _last
    if doing != _last:
        _last = doing
        logger.info(doing)
