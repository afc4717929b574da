"""What a run has found so far, on disk after every change, and as one table beside the targets."""

import json
import time
import traceback
from contextlib import contextmanager

from accelc.measure.rounds import percentile_ms, speedup
from accelc.runtime.errors import AccelcError, reason_of
from accelc.runtime.files import atomic_write

_TARGETS = {
    ("CUDA", "PyTorch"): {"product": 0.9, 1: 1.2, 32: 0.9},
    ("WGSL", "PyTorch"): {"product": 0.75},
    ("WGSL", "CUDA"): dict.fromkeys(("product", 1, 32), 1 / 1.5),
}
"""The least speed of one over the other in fp32, for the product and for networks by their batch."""
_HEADINGS = "Case", "Ours", "Against", "Its ms", "Default: ms, speed", "Tuned: ms, speed", "Error", "Target"
_NO_GPU = "These are no GPU's figures: a software adapter, PyTorch on the CPU, or a small kit took part."
_MOST_PROBLEMS_SHOWN = 12


class Report:
    def __init__(self, folder, started):
        self.is_from_a_gpu = False
        self.problems = []
        self._folder, self._started = folder, started
        self._notes, self._times, self._errors = [], {}, {}

    def note(self, text):
        self._add(self._notes, text)

    def problem(self, what, cause):
        if (text := f"FAILED {what}: {reason_of(cause)}") not in self.problems:
            self._add(self.problems, text)

    @contextmanager
    def attempt(self, what):
        """Whatever goes wrong in one part, the others go on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (it is reported, and the run ends with status 1)
            if not isinstance(error, AccelcError):
                traceback.print_exc()
            self.problem(what, error if isinstance(error, AccelcError) else repr(error))

    def add(self, case, times, errors):
        self._errors.setdefault(case, {}).update({name: errors[name] for name in times})
        self._times.setdefault(case, {}).update(times)
        self.note(f"{case}: {len(times)} contenders are right, and were timed.")

    def text(self, most_problems=_MOST_PROBLEMS_SHOWN):
        problems = [line[:400] for line in self.problems[:most_problems]] if most_problems else self.problems
        if more := len(self.problems) - len(problems):
            problems.append(f"{more} more failures are in report.md.")
        rows = [_HEADINGS, ["---"] * len(_HEADINGS), *(row for case in list(self._times) for row in self._rows(case))]
        table = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([*self._notes, *problems, "", *[_NO_GPU, ""] * (not self.is_from_a_gpu), *table, ""])

    def _add(self, lines, text):
        lines.append(text)
        if len(lines) <= _MOST_PROBLEMS_SHOWN or lines is self._notes:
            print(f"[{time.monotonic() - self._started:3.0f} s] {text[:400]}", flush=True)
        figures = {
            str(case): {
                name: {"ms": [percentile_ms([turn], 50) for turn in times], "error": self._errors[case][name]}
                for name, times in contenders.items()
            }
            for case, contenders in self._times.items()
        }
        rounds = json.dumps({"from_a_gpu": self.is_from_a_gpu, "cases": figures}, indent=1)
        for name, content in (("report.md", self.text(most_problems=0)), ("rounds.json", rounds)):
            with atomic_write(self._folder / name) as unfinished:
                unfinished.write_text(content, encoding="utf-8")

    def _rows(self, case):
        times = self._times[case]

        def fastest(prefix):
            names = [name for name in times if name.startswith(prefix)]
            return min(names, key=lambda name: percentile_ms(times[name], 50), default=None)

        for (ours, theirs), targets in _TARGETS.items():
            if fastest(ours):
                target = targets.get("product" if case.model == "product" else case.batch)
                names = f"{ours} default", f"{ours} tuned"
                yield self._row(
                    case, ours, names, fastest(theirs) or theirs, target if case.precision == "fp32" else None
                )
        cores = [name for name in times if name.startswith("CPU")]
        for name in cores:
            yield self._row(case, name, (name, None), cores[0], None)

    def _row(self, case, title, names, rival, target):
        times, cells, verdict = self._times[case], [], "not measured"
        for name in names:
            cells.append(f"{percentile_ms(times[name], 50):.3g}" if name in times else "-")
            if name in times and rival in times:
                ratio = speedup(times[name], times[rival])
                cells[-1] += f", {ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})"
                if target and name == names[-1]:
                    verdict = "met" if ratio.low >= target else "missed" if ratio.high < target else "within noise"
        error = max(self._errors[case][name] for name in names if name in times)
        judged = f"{target:.2f}: {verdict if self.is_from_a_gpu else 'not judged'}" if target else "-"
        its_ms = f"{percentile_ms(times[rival], 50):.3g}" if rival in times else "-"
        return str(case), title, rival, its_ms, *cells, f"{error:.1g}", judged
