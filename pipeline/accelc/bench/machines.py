"""One machine of a bench: its devices, and their peaks."""

from collections.abc import Sequence
from dataclasses import replace

from accelc.measure.peak import Peak, peak_of
from accelc.runtime.devices import cpu_device
from accelc.support import progress
from accelc.support.machine import Machine, this_machine
from accelc.targets.registry import CPU
from accelc.targets.survey import Survey
from accelc.tuning.options import TuningOptions
from accelc.tuning.sites import Site, look_for


class BenchMachine:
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
            progress.step("Looking for devices")
            self._surveys[key] = look_for(targets, self._options, self.site)
        return self._surveys[key]

    def peak(self, survey: Survey, busy: bool, achieved: float) -> Peak | None:
        """One from a busy moment is measured again once the machine is calm, or a model has `achieved` more GFLOPS."""
        if survey.device is None:
            return None
        key = survey.target.name, survey.device.index
        known = self._peaks.get(key)
        if key not in self._settled and not (known and busy and achieved <= known.gflops):
            measured = peak_of(survey.working, self._options.trial_timeout)
            self._peaks[key] = max(filter(None, [known, measured]), key=lambda peak: peak.gflops, default=None)
            if not (busy and measured):
                self._settled.add(key)
        return self._peaks[key]


def own_cpu() -> Survey:
    """The framework runs on it, whether or not it is among the targets."""
    return Survey(CPU, (replace(CPU.routes[0], device=cpu_device()),))
