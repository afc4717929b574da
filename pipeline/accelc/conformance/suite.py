"""Runs the checks and a short benchmark on each of this machine's routes, within a fixed time."""

import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from accelc import __version__
from accelc.conformance import in_worker
from accelc.conformance.cases import encoder, on_cpu, residual_network
from accelc.conformance.checks import CHECKS, NotApplicableError, require_device
from accelc.conformance.privacy import anonymous
from accelc.conformance.report import WINE, Absence, Report, Result, RouteResults
from accelc.conformance.rig import Rig
from accelc.engines.base import Route, engine_name
from accelc.graph.store import Graph, save_graph
from accelc.measure.rounds import rounded
from accelc.runtime.compare import DEFAULT_TOLERANCE, check
from accelc.runtime.devices import cpu_name, package_version, usable_cores, wine_version
from accelc.runtime.errors import AccelcError, CheckError, is_disk_full, message_of
from accelc.runtime.tensors import Sample
from accelc.support import progress
from accelc.support.packages import is_installed
from accelc.support.timing import Watch
from accelc.targets.registry import all_targets, parse_target
from accelc.targets.survey import Survey, survey
from accelc.workers.worker import OutOfTimeError

NETWORKS = {"ResNet-18": residual_network, "BERT, 2 layers": encoder}

_SECONDS = 540.0
_CHECKS_SHARE = 0.6
_STEP_SECONDS = 120.0
"""So that one hung driver cannot take all of the time."""
_TIMED_SECONDS = 1.0
_MOST_AT_ONCE = 4
_TVM = "apache-tvm"


def run_suite(targets: Sequence[str] = ()) -> Report:
    """Without names, on the most capable device of each target. Real devices go first."""
    started = time.monotonic()
    progress.step("Looking for devices")
    surveys = _surveys(targets)
    routes = [route for found in surveys for route in found.working if route.engine != "tvm" or is_installed("tvm")]
    routes.sort(key=lambda route: route.device.software)
    results: list[dict[str, Result]] = [{} for _ in routes]

    jobs = [(name, number) for name in CHECKS for number in range(len(routes))]
    jobs.sort(key=lambda job: routes[job[1]].device.software)
    until = started + _SECONDS * _CHECKS_SHARE
    with ThreadPoolExecutor(min(usable_cores(), _MOST_AT_ONCE)) as pool:
        outcomes = pool.map(lambda job: _attempt(job[0], CHECKS[job[0]], routes[job[1]], until), jobs)
        for (name, number), outcome in zip(jobs, outcomes, strict=True):
            results[number][name] = outcome

    with TemporaryDirectory(prefix="accelc-") as folder:
        benches = {name: _bench_of(name, Path(folder)) for name in NETWORKS}
        for route, own in zip(routes, results, strict=True):
            own |= {name: _attempt(name, bench, route, started + _SECONDS) for name, bench in benches.items()}

    seconds = round(time.monotonic() - started)
    return anonymous(
        Report(
            __version__, f"{datetime.now(UTC):%Y-%m-%d}", _system(),
            platform.machine(), cpu_name(), usable_cores(), platform.python_version(), seconds,
            tuple(map(_route_results, routes, results)),
            tuple(absence for found in surveys for absence in _absences(found, routes, bool(targets))),
        )
    )  # fmt: skip


def _system() -> str:
    claimed = f"{platform.system()} {platform.release()}"
    return f"{WINE} {version} (as {claimed})" if (version := wine_version()) else claimed


def _surveys(names: Sequence[str]) -> list[Survey]:
    wanted = dict.fromkeys(map(parse_target, names)) or [(target, None) for target in all_targets()]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda named: survey(*named), wanted))


def _absences(found: Survey, tried: list[Route], is_named: bool) -> list[Absence]:
    if not (found.working or is_named) and (absence := found.target.absence()):
        return [Absence(found.target.name, "", absence)]
    lacking = [replace(route, reason="TVM is not installed.") for route in found.working if route not in tried]
    return [Absence(route.target, engine_name(*route.key), str(route.reason)) for route in (*found.failing, *lacking)]


def _route_results(route: Route, results: dict[str, Result]) -> RouteResults:
    device, name = route.device, engine_name(*route.key)
    versions = device.versions | ({_TVM: package_version(_TVM)} if route.engine == "tvm" else {})
    return RouteResults(route.target, name, device.name, device.software, device.driver, versions, results)


def _attempt(name: str, action: Callable[[Rig], Result | None], route: Route, until: float) -> Result:
    late = Result("not run", "Time ran out. With --target, one device has all of it.")
    if time.monotonic() >= until:
        return late
    progress.step(f"{route.target}, {engine_name(*route.key)}: {name}")
    try:
        with TemporaryDirectory(prefix="accelc-", ignore_cleanup_errors=True) as folder:
            return action(Rig(route, Path(folder), _STEP_SECONDS, until)) or Result("passed")
    except NotApplicableError as error:
        return Result("skipped", str(error))
    except OutOfTimeError:
        return late
    except AccelcError as error:
        return Result("failed", message_of(Exception(error.message)))
    except Exception as error:  # a wrong result, or a bug of ours that only this hardware meets: both are the report's
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        return Result("failed", f"{type(error).__name__}: {message_of(error)}")


def _bench_of(name: str, folder: Path) -> Callable[[Rig], Result]:
    case = NETWORKS[name]()
    samples = [Sample(feeds, on_cpu(case.proto, feeds)) for feeds in map(case.feeds, range(2))]
    return partial(_bench, save_graph(case.model(), folder), samples)


def _bench(graph: Graph, samples: list[Sample], rig: Rig) -> Result:
    """A software adapter is checked, and not timed."""
    with rig.load(graph) as runner:
        if problem := check(runner.run, samples, DEFAULT_TOLERANCE).problem:
            raise CheckError(f"It is wrong: {problem}.")
        require_device(runner)
        if rig.route.device.software:
            return Result("passed")
        watch = Watch()
        seconds = runner.loaded.call(in_worker.median_seconds, samples[0].inputs, _TIMED_SECONDS)
        return Result("passed", median_ms=rounded(1000 * seconds), busy=watch.was_busy())
