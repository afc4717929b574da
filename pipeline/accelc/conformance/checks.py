"""The checks. Each raises if its route fails, and `NotApplicableError` if it has nothing to try there."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from accelc.api.compile import compile
from accelc.api.load import load
from accelc.conformance import in_worker
from accelc.conformance.cases import ATTENTION, CONVOLUTIONAL, DYNAMIC, HALF, INDEXED, RECURRENT, ints, on_cpu
from accelc.conformance.rig import Rig
from accelc.engines.base import Candidate, Route, Space, Tweak
from accelc.runtime.errors import CheckError, InputError, OutOfRangeError
from accelc.runtime.tensors import Array
from accelc.workers.runner import RemoteRunner
from accelc.workers.worker import Worker

_STRAYS: list[tuple[str, dict[str, Array]]] = [
    ("Gather", {"ids": ints(3, 9999)}),
    ("Gather", {"ids": ints(-51, 3)}),
    ("GatherElements", {"picks": np.full((50, 1), 8)}),
    ("Gather(ND)?", {"pairs": ints([3, 8])}),  # which some engines get as a Gather
    ("Gather(ND)?", {"pairs": ints([-(10**9), 0])}),
    ("ScatterElements", {"places": np.full((50, 1), 10**9)}),
    ("ScatterND", {"rows": ints([50])}),
    ("Gather", {"steps": ints(0, 49)}),
    ("Gather", {"amounts": np.array([1, 1e9], np.float32)}),
]


class NotApplicableError(Exception):
    """The route has no such feature."""


def require_device(runner: RemoteRunner) -> None:
    if left := runner.cpu_nodes():
        raise CheckError(f"It leaves {' and '.join(left)} on the CPU.")


def convolutions(rig: Rig) -> None:
    first, second = CONVOLUTIONAL.feeds(1), CONVOLUTIONAL.feeds(2)
    with rig.load(CONVOLUTIONAL) as runner:
        # Both come back only after the second call, which must not have touched the first one's result.
        earlier, later = runner.loaded.call(in_worker.run_twice, first, second)
        require_device(runner)
    CONVOLUTIONAL.assert_right(earlier, first)
    CONVOLUTIONAL.assert_right(later, second)


def attention(rig: Rig) -> None:
    with rig.load(ATTENTION) as runner:
        for feeds in map(ATTENTION.feeds, range(3)):
            ATTENTION.assert_right(runner.run(feeds), feeds)
        require_device(runner)


def half_precision(rig: Rig) -> None:
    if rig.route.target == "cpu":
        raise NotApplicableError("Half precision is for GPUs.")
    with rig.load(HALF) as runner:
        HALF.assert_right(runner.run(HALF.feeds()), HALF.feeds(), bound=2e-2)
        require_device(runner)


def threads(rig: Rig) -> None:
    """Calls of different sizes get their own results."""
    case = CONVOLUTIONAL if rig.space(DYNAMIC).compiler else DYNAMIC  # a compiler takes one size
    all_feeds = [case.feeds(seed, size=1 + seed % 2) for seed in range(12)]
    with rig.load(case) as runner:
        results = runner.loaded.call(in_worker.run_in_threads, all_feeds)
    for outputs, feeds in zip(results, all_feeds, strict=True):
        case.assert_right(outputs, feeds)


def two_models(rig: Rig) -> None:
    """Those of one process run side by side, and outlive each other."""
    if rig.route.engine != "ort":
        raise NotApplicableError("Only ONNX Runtime's sessions share their device's queue.")
    (plan, files), all_feeds = rig.build(CONVOLUTIONAL), [CONVOLUTIONAL.feeds(seed) for seed in range(17)]
    with rig.start(plan, files) as runner:
        results = runner.loaded.call(in_worker.run_side_by_side, plan, all_feeds[1:])
        last = runner.loaded.call(in_worker.outlive_a_newer_session, plan, all_feeds[0])
    for outputs, feeds in zip([last, *results], all_feeds, strict=True):
        CONVOLUTIONAL.assert_right(outputs, feeds)


def state_on_the_device(rig: Rig) -> None:
    """Outputs can be fed back there, and stay as they were."""
    feeds = RECURRENT.feeds()
    with rig.load(RECURRENT) as runner:
        steps = runner.loaded.call(in_worker.feed_back, feeds, 4)
    np.testing.assert_array_equal(steps[0], feeds["x"])
    for before, after in pairwise(steps):
        RECURRENT.assert_right({"y": after}, feeds | {"x": before})


def tuned_settings(rig: Rig) -> None:
    """They are right, and so is a start from what they saved."""
    candidate = _with_all(rig.space(CONVOLUTIONAL), lambda tweak: "graph_capture" not in tweak.settings)
    feeds = CONVOLUTIONAL.feeds()
    with rig.load(CONVOLUTIONAL, candidate) as runner:
        CONVOLUTIONAL.assert_right(runner.run(feeds), feeds)
        caches = runner.save_caches(rig.folder)
    if caches:
        with rig.load(CONVOLUTIONAL, candidate, caches) as runner:
            CONVOLUTIONAL.assert_right(runner.run(feeds), feeds)


def graph_capture(rig: Rig) -> None:
    """A captured graph sees each call's inputs."""
    space = rig.space(CONVOLUTIONAL)
    candidate = _with_all(space, lambda tweak: "graph_capture" in tweak.settings)
    if candidate == space.default:
        raise NotApplicableError("This provider has no graph capture here.")
    with rig.load(CONVOLUTIONAL, candidate) as runner:
        for feeds in map(CONVOLUTIONAL.feeds, range(5)):  # providers record on the second or third call
            CONVOLUTIONAL.assert_right(runner.run(feeds), feeds)


def _with_all(space: Space, wanted: Callable[[Tweak], bool]) -> Candidate:
    candidate = space.default
    for tweak in filter(wanted, [*space.tweaks, *filter(None, [space.remedy])]):
        candidate = tweak.applied_to(candidate)
    short_search = {"beam_seconds": 2} if "beam_seconds" in candidate.settings else {}
    return replace(candidate, settings={**candidate.settings, **short_search})


def unusual_inputs(rig: Rig) -> None:
    """Which engine won must not change what an application sees."""
    with rig.load(INDEXED) as runner:
        for check in (_stray_indices, _indices_at_the_ends, _large_integers, _nan_and_infinity, _errors_in_threads):
            check(runner, INDEXED.feeds())


def _stray_indices(runner: RemoteRunner, ordinary: dict[str, Array]) -> None:
    for operator, changed in _STRAYS:
        try:
            runner.run(ordinary | changed)
        except OutOfRangeError as error:
            if not re.match(f"{operator} was given", error.message):
                raise
        else:
            raise CheckError(f"An index out of range in {next(iter(changed))!r} raises no error.")
    INDEXED.assert_right(runner.run(ordinary), ordinary)


def _indices_at_the_ends(runner: RemoteRunner, ordinary: dict[str, Array]) -> None:
    feeds = ordinary | {"ids": np.array([-50, 49], np.longlong), "picks": np.full((50, 1), -8), "pairs": ints([49, -8])}
    feeds |= {"places": np.full((50, 1), -1), "rows": ints([-50]), "steps": ints(-51, 48)}
    INDEXED.assert_right(runner.run(feeds), feeds)


def _large_integers(runner: RemoteRunner, ordinary: dict[str, Array]) -> None:
    """Squares of 25, 41 and 63 bits are exact, or an error."""
    for count in (5001, 2**20 + 1, 2**31 + 1):
        try:
            outputs = runner.run(ordinary | {"counts": ints(3, count)})
        except InputError as error:
            if "bits, which" not in error.message:
                raise
        else:
            found = outputs["squares"].tolist(), outputs["remainders"].tolist()
            np.testing.assert_equal(found, ([9, count**2], [2, count**2 % 7]), f"the square of {count}")


def _nan_and_infinity(runner: RemoteRunner, ordinary: dict[str, Array]) -> None:
    """They reach the outputs that see them, and no others."""
    for value in (np.nan, np.inf):
        expected, x = on_cpu(INDEXED.proto, ordinary), ordinary["x"].copy()
        x[0, 1, 0, 0], expected["scores"][0, 1, 0], expected["signs"][0, 1, 0, 0] = value, np.nan, np.sign(value)
        for name, array in runner.run(ordinary | {"x": x}).items():
            np.testing.assert_allclose(array, expected[name], 1e-4, 1e-4, err_msg=f"{name}, from {value}")


def _errors_in_threads(runner: RemoteRunner, _: dict[str, Array]) -> None:
    all_feeds = [INDEXED.feeds(seed) | (stray if seed % 2 else {}) for seed, (_, stray) in enumerate(_STRAYS)]
    results = runner.loaded.call(in_worker.call_in_threads, all_feeds)
    for seed, (result, feeds) in enumerate(zip(results, all_feeds, strict=True)):
        if isinstance(result, BaseException) if seed % 2 == 0 else not isinstance(result, OutOfRangeError):
            raise CheckError("Of several threads, one does not get its own result or error.")
        if not isinstance(result, BaseException):
            INDEXED.assert_right(result, feeds)


def artifact(rig: Rig) -> None:
    """A model is compiled for this route, and loads on its device."""
    with Worker(timeout=2 * rig.timeout, not_after=rig.not_after) as worker:
        outputs = worker.call(_compile_and_run, rig.route, rig.folder)
    CONVOLUTIONAL.assert_right(outputs, CONVOLUTIONAL.feeds())


def _compile_and_run(route: Route, folder: Path) -> dict[str, Array]:
    model, out = CONVOLUTIONAL.save(folder / "model.onnx"), folder / "artifact"
    (variant,) = compile(
        model, target=f"{route.target}:{route.device.index}", engine=route.engine, provider=route.provider, budget=0,
        out=out, logs=folder / "logs",
    ).manifest.variants  # fmt: skip
    if (variant.status, variant.tuned_on, variant.cpu_nodes) != ("tuned", route.device, ()):
        raise CheckError(f"Its variant is {variant.status} on {variant.device}, with {variant.cpu_nodes} on the CPU.")
    with load(out, target=route.target, strict=True) as session:
        if session.target != route.target:
            raise CheckError(f"It is loaded on {session.target}.")
        return dict(session.run(CONVOLUTIONAL.feeds()))


CHECKS = {
    check.__name__.replace("_", " "): check
    for check in (
        convolutions, attention, half_precision, state_on_the_device, unusual_inputs, artifact, threads, two_models,
        tuned_settings, graph_capture,
    )
}  # fmt: skip
"""The most telling first, since the last are left out where time runs short."""
