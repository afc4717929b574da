"""Summaries of a race. Calls in one round share the machine's mood, so the round is the unit of evidence."""

import numpy as np

from accelc.measure.timing import Rounds
from accelc.runtime.manifest import Ratio

_RESAMPLES = 2000


def percentile_ms(rounds: Rounds, percent: float) -> float:
    return _rounded(1000 * np.percentile(np.concatenate(rounds), percent))


def speedup(rounds: Rounds, over: Rounds) -> Ratio:
    """The median of the ratios within each round that both ran, with a bootstrap interval."""
    ratios = np.array([np.median(theirs) / np.median(ours) for ours, theirs in zip(rounds, over, strict=False)])
    resampled = np.median(np.random.default_rng(0).choice(ratios, (_RESAMPLES, len(ratios))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Ratio(_rounded(np.median(ratios)), _rounded(low), _rounded(high))


def _rounded(value: np.floating) -> float:
    return float(f"{value:.4g}")
