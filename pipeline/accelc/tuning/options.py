"""What the user can ask of a search."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelc.engines.tvm.architectures import by_target
from accelc.runtime.compare import DEFAULT_TOLERANCE
from accelc.runtime.devices import checked_threads
from accelc.runtime.errors import InputError

DEFAULT_LOGS = Path("tuning_logs")

_SECONDS_IN = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_PART = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*(ms|second|sec|s|minute|min|m|hour|h)s?\s*")


@dataclass(frozen=True)
class TuningOptions:
    engine: str | None = None
    provider: str | None = None
    budget: float = 60.0
    trial_timeout: float = 600.0
    logs: Path = DEFAULT_LOGS
    fresh: bool = False
    tolerance: float = DEFAULT_TOLERANCE
    architectures: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By target, those to carry code for."""
    winograd: bool | None = None
    """None leaves it to the samples."""
    threads: int | None = None
    """On the CPU. None takes all that this process may use."""

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < math.inf:
            raise InputError(f"--tolerance must be above zero, and is {self.tolerance}.")
        if self.trial_timeout <= 0:
            raise InputError("--trial-timeout must be above zero.")
        if self.logs.exists() and not self.logs.is_dir():
            raise InputError(f"--logs must be a folder, and {self.logs} is a file.")

    def admits(self, engine: str, provider: str) -> bool:
        return self.engine in (None, engine) and self.provider in (None, provider)


def tuning_options(
    engine: str | None,
    provider: str | None,
    budget: str | float,
    trial_timeout: str | float,
    logs: str | os.PathLike[str],
    fresh: bool,
    tolerance: float | None,
    architectures: Sequence[str] = (),
    winograd: bool | None = None,
    threads: int | None = None,
) -> TuningOptions:
    """From the values as users give them."""
    return TuningOptions(
        engine and engine.lower(),
        provider and provider.lower(),
        parse_duration(budget, "--budget"),
        parse_duration(trial_timeout, "--trial-timeout"),
        Path(logs),
        fresh,
        DEFAULT_TOLERANCE if tolerance is None else tolerance,
        by_target(architectures),
        winograd,
        checked_threads(threads),
    )


def parse_duration(duration: str | float, option: str) -> float:
    """Seconds, from a number or from text such as `90s`, `10 min` or `1h30m`."""
    text = str(duration).strip().lower()
    if text and not _PART.sub("", text):
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in _PART.findall(text))
    else:
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{option} cannot be {duration!r}.", "Give a time such as 90s, 10m or 1h30m.")
    return seconds
