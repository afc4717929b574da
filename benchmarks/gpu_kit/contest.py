"""Checks whole models against PyTorch in float64, and times them in alternating rounds, each in a process of its own.

A call is timed by the host's clock, on every side: from inputs that lie on the device until the device has finished.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from accelc.engines.tvm.cpu import instruction_set
from accelc.measure.rounds import Rounds
from accelc.runtime.devices import cpu_features
from accelc.runtime.errors import CheckError, UnavailableError
from accelc.support.timing import time_calls
from accelc.workers.worker import Worker

from .crew import there
from .kit import LANGUAGES

BOUNDS = {"fp32": 1e-4, "fp16": 2e-2}
"""For errors, as a share of the largest result."""
_ROUNDS = 5
_TIMEOUT = 120


def error_of(result, expected):
    return float(np.abs(result - expected).max() / np.abs(expected).max()) if result.shape == expected.shape else np.inf


class Contests:
    def __init__(self, kit, torch_device, report, not_after):
        self._kit, self._torch_device, self._report, self._not_after = kit, torch_device, report, not_after
        self._references = {}

    def on_gpu(self, case, records):
        """`records` has each provider's device and kernel records."""
        entries = {
            f"{LANGUAGES[provider]} {name}": (there("carried", "on_gpu"), self._kit, case, provider, device, chosen)
            for provider, (device, known) in records.items()
            for name, chosen in (("default", []), ("tuned", known))
            if (case, provider) in self._kit.menus
        }
        with ExitStack() as stack:
            torch = self._worker(stack)
            contenders = self._started(stack, case, entries, meanwhile=partial(self._reference, torch, case))
            # Only now, since cuDNN chooses by timing, and so needs the card to itself.
            with self._report.attempt(f"{case}: PyTorch"):
                for form in torch.call(there("peer", "forms"), case, self._torch_device):
                    with self._report.attempt(f"{case}: PyTorch, {form}"):
                        contenders[f"PyTorch, {form}"] = torch.keep(
                            there("peer", "Peer"), case, form, self._torch_device
                        )
            self._race(case, contenders)

    def on_cpu(self, case):
        cores, features = len(os.sched_getaffinity(0)), set(cpu_features())
        usable = [each for each in self._kit.processors[case] if each.instructions.needs <= features]
        if not usable:
            raise UnavailableError(f"The kit has no code for {instruction_set(features).name}.")
        entries = {
            f"CPU {each.instructions.name} {each.threads}": (there("carried", "on_cpu"), self._kit, case, each)
            for each in usable
            if each.instructions == usable[0].instructions and each.threads <= cores
        }
        with ExitStack() as stack:
            meanwhile = partial(self._reference, self._worker(stack), case)
            self._race(case, self._started(stack, case, entries, meanwhile))

    def _worker(self, stack):
        worker = stack.enter_context(Worker(timeout=_TIMEOUT, not_after=self._not_after))
        stack.callback(worker.kill)
        return worker

    def _reference(self, torch, case):
        if (case.model, case.batch) not in self._references:
            self._references[case.model, case.batch] = torch.call(there("peer", "reference"), case, self._torch_device)

    def _started(self, stack, case, entries, meanwhile):
        contenders = {}
        with ThreadPoolExecutor(len(entries) + 1) as threads:
            futures = {name: threads.submit(self._worker(stack).keep, *entry) for name, entry in entries.items()}
            meanwhile()
        for name, future in futures.items():
            with self._report.attempt(f"{case}: {name}"):
                contenders[name] = future.result()
        return contenders

    def _race(self, case, contenders):
        errors, timers = {}, {}
        for name, contender in contenders.items():
            with self._report.attempt(f"{case}: {name}"):
                errors[name] = error_of(contender.call(_result), self._references[case.model, case.batch])
                if not errors[name] <= BOUNDS[case.precision]:
                    raise CheckError(f"It is wrong by {errors[name]:.2g} of the largest result, so it was not timed.")
                timers[name] = partial(contender.call, _time)
        rounds = Rounds(timers)
        rounds.run(_ROUNDS)
        for name, failure in rounds.failures.items():
            self._report.problem(f"{case}: {name}", failure)
        self._report.add(case, rounds.times, errors)


def _result(contender):
    return contender.result()


def _time(contender, calls):
    return time_calls(contender.call, calls)
