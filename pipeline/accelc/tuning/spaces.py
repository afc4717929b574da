"""Which candidates compete for one device, in fp32 and in the reduced precisions that are asked for."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accelc.engines.base import Route, Space, Tweak
from accelc.engines.registry import engines
from accelc.precision.accuracy import FLOATS, PRECISIONS
from accelc.precision.choice import MetricRequest, chosen_bound, named_metric
from accelc.precision.user_metric import UserFunction
from accelc.runtime.errors import AccelcWarning, CheckError, EngineError, InputError, did_you_mean
from accelc.runtime.generation.description import DECODER
from accelc.runtime.generation.steps import has_cache
from accelc.runtime.manifest import ModelInfo, Variant
from accelc.runtime.runner import CACHE
from accelc.sources.export import Export
from accelc.sources.unusual import has_no_data_pixels
from accelc.targets.survey import Survey
from accelc.tuning.options import TuningOptions

_ALIASES = {
    "float32": "fp32", "f32": "fp32", "float16": "fp16", "f16": "fp16", "half": "fp16", "bfloat16": "bf16", "i8": "int8"
}  # fmt: skip


def spaces_of(survey: Survey, export: Export, options: TuningOptions) -> list[Space]:
    """The target's default comes first, and reduced precisions last. State is never rounded to bf16."""
    spaces, plain = [], [space_for(route, export, options) for route in survey.working]
    for space in plain:
        # A compiler is given one form of the graph, since its search goes kernel by kernel.
        forms = [] if space.compiler else [Tweak(rewrites=(form,)) for form in export.main().forms]
        spaces.append(replace(space, tweaks=(*forms, *space.tweaks)))
    return spaces + [
        in_precision(space, precision)
        for precision in export.reduced
        for space in plain
        if gains_from(precision, space.route) and not (precision == "bf16" and space.all_in_bf16 and export.state)
    ]


def in_precision(space: Space, precision: str) -> Space:
    default = space.default.in_precision(precision)
    if precision == "bf16" and space.all_in_bf16:
        default = space.all_in_bf16.applied_to(default)
    if precision == "int8":
        default = space.for_int8.applied_to(default)
    return replace(space, default=default, remedy=space.remedy if precision in FLOATS else None)


def space_for(route: Route, export: Export, options: TuningOptions) -> Space:
    if options.threads and route.target == "cpu":
        route = replace(route, device=replace(route.device, threads=options.threads))
    operators = export.graph.operators | ({CACHE: 1} if has_cache(export.signature) else {})
    space = engines()[route.engine].space(route, operators, export.state is not None)
    return _fitted(space, export, options)


def _fitted(space: Space, export: Export, options: TuningOptions) -> Space:
    compiler = space.compiler and space.compiler.for_inputs(export.signature, export.example)
    space = replace(space, compiler=compiler, carried=tuple(_fitted(each, export, options) for each in space.carried))
    if options.threads and space.route.target == "cpu":
        space = replace(space, default=Tweak({"threads": options.threads}).applied_to(space.default))
    is_at_stake = "Conv" in export.graph.operators or options.winograd is not None
    if space.without_winograd and is_at_stake and not allows_winograd(export, options):
        return replace(space, default=space.without_winograd.applied_to(space.default), remedy=None)
    return space


def allows_winograd(export: Export, options: TuningOptions) -> bool:
    if options.winograd is not None:
        return options.winograd
    return not any(has_no_data_pixels(sample.inputs) for sample in export.samples)


def gains_from(precision: str, route: Route) -> bool:
    return engines()[route.engine].gains_from(precision, route)


def travels(route: Route) -> bool:
    """Whether its engine compiles code for it that runs on other devices too."""
    return bool(engines()[route.engine].routes_for_code_of(route))


def route_to_prepare(survey: Survey, options: TuningOptions) -> Route | None:
    """None if a route that may compete works here, and if the user should rather mend one that does not."""
    admitted = [route for route in survey.routes if options.admits(*route.key)]
    if any(route in survey.working for route in admitted):
        return None
    compiled = next(filter(travels, admitted), None)
    is_absent, wants_code = survey.device is None, compiled and survey.target.name in options.architectures
    if is_absent and not wants_code and survey.routes[0] in admitted:
        return survey.routes[0]
    return compiled if compiled and (is_absent or wants_code or compiled.is_foreign) else None


def route_to_prepare_in(precision: str, first: Route, survey: Survey, options: TuningOptions) -> Route | None:
    """The one for fp32 if it has kernels in that precision too, or else another of its engine's that has."""
    others = (route for route in survey.routes if route.engine == first.engine and not route.maker)
    routes = (first, *(route for route in others if options.admits(*route.key)))
    return next((route for route in routes if precision == "fp32" or gains_from(precision, route)), None)


@dataclass(frozen=True)
class PrecisionRequest:
    """fp32 competes whatever is asked."""

    names: tuple[str, ...] = ()
    calibration: Path | None = None
    tolerance: float | None = None
    metric: MetricRequest | None = None
    generates: bool = False
    trains: bool = False

    def __post_init__(self) -> None:
        for name in self.names:
            if name not in (*PRECISIONS, "auto"):
                raise InputError(f"--precision cannot be {name!r}.", did_you_mean(name, (*PRECISIONS, "auto")))
        if self.trains and (others := {*self.names} - {"fp32", *FLOATS, "auto"}):
            raise InputError(f"A training step is in fp32, fp16 or bf16, and cannot take --precision {min(others)}.")
        if self.trains and (self.calibration or self.metric):
            raise InputError(
                "--calibration and --metric cannot be used with --train.", "A step is judged by its gradients."
            )
        if "int8" in self.names and self.generates:
            raise InputError("--precision int8 cannot be used with --generate.", "w8 has its weights in 8 bits.")
        if "int8" in self.names and self.calibration is None:
            raise InputError(
                "int8 needs real data: ranges set on generated inputs would give wrong results.",
                "Give --calibration PATH, with 100 or more samples as arrays, images, text or a table.",
            )
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise InputError(f"--tolerance must be above zero, and is {self.tolerance}.")
        for option, given in (("--calibration", self.calibration), ("--metric", self.metric)):
            if given is not None and not self.reduced:
                raise InputError(f"{option} is for use with --precision int8, fp16, bf16, w8, w4 or auto.")
        if self.calibration is not None and not self.calibration.exists():
            raise InputError(f"{self.calibration} does not exist.")

    @classmethod
    def of(
        cls, precision: str, calibration: Path | None, tolerance: float | None,
        metric: str | UserFunction | None = None, generates: bool = False, trains: bool = False,
    ) -> "PrecisionRequest":  # fmt: skip
        name, request = precision.strip().lower(), None if metric is None else MetricRequest.of(metric)
        return cls((_ALIASES.get(name, name),), calibration, tolerance, request, generates, trains)

    @property
    def reduced(self) -> list[str]:
        """w4 changes what a model says, so it is never chosen for the user."""
        suitable = FLOATS if self.trains else ("fp16", "w8") if self.generates else (*FLOATS, "int8")
        automatic = suitable * ("auto" in self.names)
        return [name for name in PRECISIONS[1:] if name in (*self.names, *automatic)]

    def keeps(self, variant: Variant) -> bool:
        """A precision that was named stays even if it lost, for `load` to give to whoever asks for it."""
        has_lost = variant.measurements and variant.measurements.over_fp32 and not variant.beats_fp32
        return variant.precision in self.names or not has_lost

    def applied_to(
        self,
        export: Export,
        surveys: Sequence[Survey],
        model: ModelInfo,
        workspace: Path,
        timeout: float,
        options: TuningOptions | None = None,
    ) -> Export:
        """The export with its reduced precisions. A warning says why one that was asked for is left out."""
        if not self.reduced:
            return export
        from accelc.precision.calibration import read_calibration
        from accelc.precision.mixed import mixed
        from accelc.precision.reduce import reduce

        calibration, metric = export.calibration, self.metric
        if self.calibration and not export.part:
            calibration = read_calibration(self.calibration, export, model.preprocessing)
        if export.part and not (metric and model.generation and export.part == model.generation.main_part):
            metric = MetricRequest("kl" if export.part == DECODER else "cosine")
        reduced = dict(export.reduced)
        for name in self.reduced:
            gaining = [survey for survey in surveys if _gains(survey, name, options or TuningOptions())]
            if name in self.names and (others := [s.target.name for s in surveys if s not in gaining]):
                _warn(f"No competing engine of {' or '.join(others)} gains from {name}, so it stays in fp32.")
            if gaining and name == "int8" and calibration is None:
                _warn("int8 is not tried, since it needs real data. Give that with --calibration.")
            elif gaining:
                try:
                    if name in export.to_narrow:
                        reduced[name] = mixed(export, name, self.tolerance, workspace, timeout)
                    else:
                        bound = chosen_bound(name, self.tolerance, export.main(), model.classes, metric)
                        reduced[name] = reduce(export, name, bound, calibration, workspace, timeout)
                except (CheckError, EngineError) as error:
                    where = f" of the {export.part}" * bool(export.part)
                    _warn(f"{name} is left out{where}, and fp32 stands. {error.message}")
        return replace(export, reduced=reduced, calibration=None, to_narrow={})


def judged_by(request: MetricRequest, export: Export, model: ModelInfo, timeout: float) -> Export:
    """An artifact's export, with only those of its reduced precisions that meet the metric."""
    from accelc.precision.reduce import judged_again

    if export.part:
        raise InputError("A generator keeps no real text for --metric to judge it on.", "Give --metric to `compile`.")
    if export.training:
        raise InputError("A training step is judged by its gradients, and not by --metric.")
    metric, reduced = named_metric(request, export.main(), model.classes), {}
    if not export.reduced:
        _warn("--metric has nothing to judge, since the artifact has no reduced precision. Compile with --precision.")
    for name, function in export.reduced.items():
        try:
            reduced[name] = judged_again(function, metric, timeout)
        except (CheckError, EngineError) as error:
            _warn(f"{name} is not tuned, and `load` takes the newly tuned fp32 in its place. {error.message}")
    return replace(export, reduced=reduced)


def _gains(survey: Survey, precision: str, options: TuningOptions) -> bool:
    if prepared := route_to_prepare(survey, options):
        return route_to_prepare_in(precision, prepared, survey, options) is not None
    return any(gains_from(precision, route) for route in survey.working if options.admits(*route.key))


def _warn(message: str) -> None:
    warnings.warn(message, AccelcWarning, stacklevel=3)
