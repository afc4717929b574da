"""Tables for a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from accelc.runtime.loading import proven_gain
from accelc.runtime.manifest import Manifest, Measurements, Narrowing, Outcome, Ratio, Variant
from accelc.runtime.tensors import Shape, format_shape
from accelc.runtime.training.recipe import Training
from accelc.tuning.lanes import engine_name


def table(*headers: str, numeric: Iterable[str] = ()) -> Table:
    right = set(numeric)
    columns = [
        Column(header, justify="right" if header in right else "left", no_wrap=header in right, overflow="fold")
        for header in headers
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def compile_report(folder: Path, manifest: Manifest, variants: Sequence[Variant]) -> RenderableType:
    parts = [part for index, variant in enumerate(variants) for part in _variant(manifest, variant, variants[:index])]
    return Group(
        *parts, *_caveats(manifest.model.random_weights, manifest.model.generated_inputs), Text(f"Artifact: {folder}")
    )


def artifact_report(folder: Path, manifest: Manifest) -> RenderableType:
    model, size = manifest.model, sum(file.size for file in manifest.files.values())
    lines = [
        f"{model.name}, from {model.framework} {model.framework_version}",
        f"Format {manifest.format_version}, written by accelc {manifest.accelc_version}, {size / 1e6:.1f} MB",
        *(f"Input   {spec}" for spec in manifest.inputs),
        *(f"Output  {spec}" for spec in manifest.outputs),
        *(f"Axis    {name}: {limits}" for name, limits in manifest.ranges.items()),
        "",
    ]
    return Group(*map(Text, lines), compile_report(folder, manifest, manifest.variants))


def _variant(manifest: Manifest, variant: Variant, shown: Sequence[Variant]) -> Iterator[RenderableType]:
    where = f"{variant.target} ({variant.device})" if variant.device else variant.target
    yield Text(f"{manifest.model.name} on {where}, {variant.precision}, {_shapes(variant.shapes)}", "bold")
    if step := manifest.export_of(variant).training:
        yield Text(_recipe(step.training))
    if variant.reduction:
        yield Text(_narrowing(variant.precision, variant.reduction.narrowing))
    if (measured := variant.measurements) is None:
        yield Text(
            f"Prepared, and not yet run on {variant.target}. Checked on the CPU: largest error {_error(variant.error)}."
        )
        yield Text(f"Operators expected on the CPU: {_counts(variant.cpu_node_counts) or 'none'}.")
        yield Text("Run `accelc tune` on a machine that has the device.\n")
        return
    winner = measured.winner
    if not any(other.measurements and winner in other.measurements.finalists for other in shown):
        yield from _race(measured)
    baselines = [(winner.over_framework, manifest.model.framework), (winner.over_default, "the default")]
    baselines.append((measured.over_fp32, "the best in fp32"))
    gains = [
        f"{ratio.value:.2f}x the speed of {name}" for ratio, name in baselines if ratio and ratio != Ratio(1, 1, 1)
    ]
    is_alone = all(other.precision == "fp32" for other in manifest.variants if other.target == variant.target)
    verdict = ", ".join([f"{'Winner' if is_alone else f'Best in {variant.precision}'}: {_name(winner)}", *gains])
    verdict += f". Largest error {_error(variant.error)} (bound {variant.tolerance:g})."
    if variant.target != "cpu":
        verdict += f" Operators on the CPU: {_counts(winner.cpu_nodes) or 'none'}."
    if measured.over_fp32:
        verdict += f" {_choice(manifest, variant)}"
    yield Text(f"{verdict}\n")


def _choice(manifest: Manifest, variant: Variant) -> str:
    alike = [other for other in manifest.variants if (other.target, other.device) == (variant.target, variant.device)]
    group, in_fp32 = ([other for other in alike if other.precision == name] for name in (variant.precision, "fp32"))
    if proven_gain(group, in_fp32):
        return "`load` takes it in place of fp32."
    return f"{'It does not win at every shape' if variant.beats_fp32 else 'fp32 wins'}, so `load` takes fp32."


def _narrowing(precision: str, narrowing: Narrowing) -> str:
    kept = narrowing.float_layers
    text = f"{narrowing.narrow_layers} parts of the graph are in {precision}, and {len(kept)} stay in fp32."
    if found := narrowing.agreement:
        text += f" On held-out samples, top-1 agrees with fp32 on {found.agreed} of {found.rows}"
        text += f", and on {found.confident_agreed} of the {found.confident_rows} where fp32 is confident."
    return text


def _race(measured: Measurements) -> Iterator[RenderableType]:
    winner, framework = measured.winner, measured.framework
    timed = sorted(
        (entry for entry in (winner, *measured.finalists) if entry.median_ms), key=lambda entry: entry.median_ms or 0
    )
    numeric = ("ms", *([f"vs {framework.engine}"] if framework else []), "vs default", "Error")
    grid = table("Engine", *numeric, numeric=numeric)
    for entry in [*([framework] if framework and framework.median_ms else []), *timed]:
        over = [entry.over_framework, entry.over_default] if framework else [entry.over_default]
        cells = [_name_with_placement(entry), _ms(entry.median_ms), *map(_ratio, over), _error(entry.error)]
        grid.add_row(*map(Text, cells), style="bold green" if entry is winner else None)
    yield grid
    yield from map(Text, _also_ran([*filter(None, [framework]), *measured.finalists, *measured.eliminated]))


def _recipe(training: Training) -> str:
    recipe = training.recipe
    numbers = {"lr": recipe.lr, "momentum": recipe.momentum, "weight decay": recipe.weight_decay, "clip": recipe.clip}
    parts = [f"loss {recipe.loss}", recipe.optimizer, *(f"{name} {x:g}" for name, x in numbers.items() if x)]
    return f"A training step of {len(training.trained)} weights: {', '.join(parts)}."


def _also_ran(entries: Sequence[Outcome]) -> Iterator[str]:
    untimed = [entry for entry in entries if entry.median_ms is None]
    for status, heading in (("ok", "Dropped in the search"), ("skipped", "Skipped for time")):
        if names := [_name(entry) for entry in untimed if entry.status == status]:
            yield f"{heading}: {'; '.join(names)}"
    for entry in untimed:
        if entry.status not in ("ok", "skipped"):
            yield f"{_name(entry)} {'failed' if entry.status == 'failed' else 'is ' + entry.status}: {entry.reason}"


def _caveats(random_weights: bool, generated_inputs: bool) -> list[Text]:
    labels = ["random weights"] * random_weights + ["generated inputs"] * generated_inputs
    return [Text(f"Checked and timed with {' and '.join(labels)}.")] if labels else []


def _name(outcome: Outcome) -> str:
    name = engine_name(outcome.engine, outcome.provider)
    return f"{name} ({outcome.label})" if outcome.label not in ("", "source") else name


def _name_with_placement(outcome: Outcome) -> str:
    return _name(outcome) + (f"; on the CPU: {_counts(outcome.cpu_nodes)}" if outcome.cpu_nodes else "")


def _counts(operators: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in operators.items())


def _shapes(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items())


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None or ratio == Ratio(1, 1, 1):
        return "" if ratio is None else "1"
    return f"{ratio.value:.2f} ({ratio.low:.2f}-{ratio.high:.2f})"


def _error(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if error else "0"
