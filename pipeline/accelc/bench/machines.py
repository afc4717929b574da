"""One machine of a bench: its devices, and their peaks."""

import warnings
from collections.abc import Sequence

from accelc.measure.peak import Peak, measure_peak
from accelc.runtime.devices import cpu_device
from accelc.runtime.errors import AccelcError, AccelcWarning
from accelc.support import progress
from accelc.support.machine import Machine, this_machine
from accelc.targets.base import Backend, Survey
from accelc.targets.cpu import CPU
from accelc.tuning.options import TuningOptions
from accelc.tuning.selection import look_for
from accelc.tuning.sites import Site
from accelc.workers.interpreter import THIS_PYTHON


class Stand:
    """Looks for each device and measures it once, however many cases it runs."""

    def __init__(self, site: Site, machine: Machine, options: TuningOptions) -> None:
        self.machine = machine
        self.site = site
        self._options = options
        self._surveys: dict[tuple[str, ...], list[Survey]] = {}
        self._peaks: dict[tuple[str, int], Peak | None] = {}
        self._settled: set[tuple[str, int]] = set()

    @property
    def is_here(self) -> bool:
        return self.machine == this_machine()

    def surveys(self, targets: Sequence[str]) -> list[Survey]:
        if (key := tuple(targets)) not in self._surveys:
            self._surveys[key] = look_for(targets, self._options, self.site)
        return self._surveys[key]

    def peak(self, survey: Survey, busy: bool, achieved: float) -> Peak | None:
        """None for a software adapter, whose peak would say nothing.

        One from a busy moment is measured again once the machine is calm, or a model has `achieved` more GFLOPS.
        """
        if not survey.backends or survey.backends[0].device.software:
            return None
        key = survey.target.name, survey.backends[0].device.index
        known = self._peaks.get(key)
        if key not in self._settled and not (known and busy and achieved <= known.gflops):
            measured = self._measure(survey.backends[0])
            self._peaks[key] = max(filter(None, [known, measured]), key=lambda peak: peak.gflops, default=None)
            if not (busy and measured):
                self._settled.add(key)
        return self._peaks[key]

    def _measure(self, backend: Backend) -> Peak | None:
        progress.step(f"Measuring the peak of {backend.device.label}")
        try:
            return measure_peak(backend, self._options.trial_timeout)
        except AccelcError as error:
            message = f"The peak of {backend.device.label} cannot be measured. {error.message}"
            warnings.warn(message, AccelcWarning, stacklevel=2)
            return None


def own_cpu() -> Survey:
    """The framework runs on it, whether or not it is among the targets."""
    return Survey(CPU, (Backend(CPU.routes[0], cpu_device(), THIS_PYTHON),), ())
