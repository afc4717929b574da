"""How an artifact's variants did, for `compile`, `tune` and `inspect`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from accelc.artifact.documents import example_arguments
from accelc.engines.base import engine_name
from accelc.precision.accuracy import PRECISIONS
from accelc.reports import text
from accelc.reports.text import BASELINE, TextTable, candidate, command, lines
from accelc.runtime.functions import MAIN
from accelc.runtime.generation.steps import SOURCE, Steps, has_cache
from accelc.runtime.manifest import Manifest, Measurements, Outcome, Ratio, Variant
from accelc.runtime.ranking import proven_gain
from accelc.runtime.reduction import Narrowing
from accelc.runtime.runner import CACHE
from accelc.runtime.training.recipe import Training

_FILES_BY_PREPROCESSING = {"scale": "PHOTO.jpg", "tokenizer": "TEXTS.txt", "columns": "ROWS.csv"}
_KEY = "ms is the median time of a call. A column 'vs' is how many times faster, with a 95% interval."
_WINOGRAD = (
    "It uses Winograd's convolution, in which a NaN or a 'no data' pixel such as -9999 spoils nearby results that "
    "do not see it. --no-winograd ends that."
)


def compile_report(folder: Path, manifest: Manifest, variants: Sequence[Variant]) -> RenderableType:
    return Group(*_results(folder, manifest, variants), *_next_steps(folder, manifest, variants))


def artifact_report(folder: Path, manifest: Manifest) -> RenderableType:
    model, size = manifest.model, sum(file.size for file in manifest.files.values())
    contents = [
        f"{model.name}, from {model.framework} {model.framework_version}",
        f"Format {manifest.format_version}, written by accelc {manifest.accelc_version}, {size / 1e6:.1f} MB",
        *(f"Input   {spec}" for spec in manifest.inputs if not spec.name.startswith((CACHE, SOURCE))),
        *(f"Output  {spec}" for spec in manifest.outputs),
        *(f"Axis    {name}: {limits}" for name, limits in manifest.ranges.items()),
        "",
    ]
    return Group(*map(Text, contents), compile_report(folder, manifest, manifest.variants))


def _results(folder: Path, manifest: Manifest, variants: Sequence[Variant]) -> Iterator[RenderableType]:
    for variant in variants:
        yield from _section(manifest, variant)
    if any(variant.measurements for variant in variants):
        yield lines(_KEY, style="dim")
    if made_up := text.made_up(manifest.model.random_weights, manifest.model.generated_inputs):
        yield lines(f"Checked and timed with {' and '.join(made_up)}.")
    yield lines(*dict.fromkeys(line for variant in variants for line in _doubts(manifest, variant)), style="yellow")
    yield Text(f"Artifact: {folder}\n")
    for variant in variants:
        if variant.measurements:
            yield from _verdict(manifest, variant, variant.measurements, _distinction(manifest, variant, variants))


def _doubts(manifest: Manifest, variant: Variant) -> Iterator[str]:
    findings = manifest.export_of(variant).functions[MAIN].findings
    yield from map(text.proves_little, findings.weaknesses)
    yield from (f"The export differs from {manifest.model.framework} {each}" for each in findings.differences)
    yield from (f"On {variant.target} in {variant.precision}, it differs {each}" for each in variant.differences)


def _section(manifest: Manifest, variant: Variant) -> Iterator[RenderableType]:
    yield _heading(manifest, variant, variant.precision)
    if step := manifest.export_of(variant).training:
        yield lines(_recipe(step.training))
    if has_cache(signature := manifest.export_of(variant).signature):
        steps = Steps(signature)
        yield lines(f"A context of {steps.context:,} tokens, whose cache takes {steps.cache_bytes / 1e6:,.1f} MB.")
        yield lines("What is timed is a short prompt and a few steps after it. `accelc bench` gives tokens a second.")
    if variant.reduction and step:
        count = variant.reduction.narrowing.narrow_layers
        yield lines(f"Its {count} products are in {variant.precision}, and its weights in fp32.")
    elif variant.reduction:
        yield lines(_narrowing(variant.precision, variant.reduction.narrowing))
    if variant.architectures:
        yield lines(f"Holds accelc's own kernels for: {', '.join(variant.architectures)}.")
    if variant.uses_winograd:
        yield lines(_WINOGRAD)
    if manifest.export_of(variant).signature.draws:
        yield lines("It samples new noise in each call, and was checked with the same noise as its source.")
    error = f"error {text.error(variant.error)} (bound {variant.tolerance:g})."
    if (measured := variant.measurements) is None:
        yield lines(f"Prepared, and not yet run on {variant.target}. Checked on the CPU: largest {error}")
        if variant.architectures:
            yield lines("The kernels have default schedules, and are checked on the samples when they are loaded.")
        yield lines(f"Operators expected on the CPU: {text.counts(variant.cpu_node_counts) or 'none'}.", "")
        return
    yield from _comparison(manifest, measured, variant.precision)
    placement = f" Operators on the CPU: {text.counts(measured.winner.cpu_nodes) or 'none'}."
    yield lines(f"Largest {error}" + placement * (variant.target != "cpu"))
    differing = {each.inputs for each in variant.differences}
    kinds = [kind for kind in manifest.export_of(variant).functions[MAIN].findings.agrees_on if kind not in differing]
    yield lines(*[f"Also right on: {', '.join(kinds)}."] * bool(kinds), "")
    if variant.precision == "fp32":
        kept = {other.precision for other in _on_same_device(manifest, variant) if other.shapes == variant.shapes}
        for precision in sorted({*map(_precision, (*measured.finalists, *measured.eliminated))} - kept):
            yield _heading(manifest, variant, f"{precision} (tried, and not kept)")
            yield from (*_comparison(manifest, measured, precision), lines(""))


def _heading(manifest: Manifest, variant: Variant, precision: str) -> RenderableType:
    where = f"{variant.target} ({variant.device})" if variant.device else variant.target
    return lines(f"{manifest.model.name} on {where}, {precision}, {_inputs(manifest, variant)}", style="bold")


def _inputs(manifest: Manifest, variant: Variant) -> str:
    """A generator's users know its networks, and not their tensors."""
    part = manifest.export_of(variant).part
    return f"its {part}" if part else text.shapes(variant.shapes)


def _comparison(manifest: Manifest, measured: Measurements, precision: str) -> Iterator[RenderableType]:
    """The candidates of one precision. Beside those of a reduced one are the rows in fp32 that they are judged by."""
    winners = [variant.measurements.winner for variant in manifest.variants if variant.measurements]
    framework, default = measured.framework, _default(measured)
    timed = sorted((measured.winner, *measured.finalists), key=lambda outcome: outcome.median_ms or 0)
    everything = [*filter(None, [framework]), *timed, *measured.eliminated]
    rows: list[list[str]] = []
    best = None
    for outcome in sorted(everything, key=lambda outcome: _precision(outcome) == precision):
        roles = {"framework": outcome is framework, "default": outcome is default, "winner": outcome in winners}
        role, own = ", ".join(name for name, has in roles.items() if has), _precision(outcome)
        if outcome.median_ms and (own == precision or (own == "fp32" and role)):
            best = len(rows) if own == precision and roles["winner"] else best
            names = [candidate(outcome), role if own == precision else f"fp32 {role}"]
            ratios = [text.ratio(outcome.over_framework), text.ratio(outcome.over_default)]
            figures = [text.number(outcome.median_ms), *ratios, text.error(outcome.error)]
            rows.append([*names, *figures, text.counts(outcome.cpu_nodes)])
    numeric = ["ms", f"vs {manifest.model.framework}", "vs default", "Error"]
    yield TextTable(["Engine", "Role", *numeric, "On the CPU"], rows, numeric, best)
    if measured.busy:
        yield lines(text.BUSY, style="yellow")
    yield lines(*_untimed([item for item in everything if item.median_ms is None and _precision(item) == precision]))


def _untimed(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for status, heading in (("ok", "Dropped in the search"), ("skipped", "Skipped for time")):
        if names := [candidate(outcome) for outcome in outcomes if outcome.status == status]:
            yield f"{heading}: {'; '.join(names)}"
    for outcome in outcomes:
        if outcome.status not in ("ok", "skipped"):
            yield f"{candidate(outcome)} {'is ' * (outcome.status != 'failed')}{outcome.status}: {outcome.reason}"


def _verdict(manifest: Manifest, variant: Variant, measured: Measurements, which: str) -> Iterator[RenderableType]:
    winner, default = measured.winner, _default(measured)
    yield lines(f"Winner{which}: {candidate(winner)}, {text.number(winner.median_ms)} ms", style="bold green")
    if default is None:
        facts = ["The default engine gave no time to compare with."]
    elif default is winner:
        facts = [
            f"It is the default engine ({engine_name(winner.engine, winner.provider)}): nothing was clearly faster."
        ]
    else:
        facts = _gain(winner.over_default, f"the default engine ({engine_name(default.engine, default.provider)})")
    facts += _gain(winner.over_framework, f"the source framework ({manifest.model.framework})")
    if measured.over_fp32:
        facts += [*_gain(measured.over_fp32, "the winner in fp32"), _choice(manifest, variant)]
    yield from (Text(f"  {text.one_line(fact)}") for fact in facts)
    if measured.busy:
        yield Text(f"  {text.BUSY} Repeat it on a quiet machine.", "yellow")


def _gain(ratio: Ratio | None, baseline: str) -> list[str]:
    if ratio is None:
        return []
    return [f"{text.times(ratio.value)}x the speed of {baseline}{', within noise' * (ratio.low <= 1 <= ratio.high)}."]


def _distinction(manifest: Manifest, variant: Variant, variants: Sequence[Variant]) -> str:
    """Whatever tells one of these variants from the others."""

    def traits(item: Variant) -> tuple[str, ...]:
        twins = {other.device for other in variants if other.target == item.target}
        where = f" on {item.target}" + f" ({item.device})" * (len(twins) > 1)
        return where, f" in {item.precision}", f" for {_inputs(manifest, item)}"

    columns = zip(traits(variant), *map(traits, variants), strict=True)
    return "".join(own for own, *others in columns if {*others} != {own})


def _next_steps(folder: Path, manifest: Manifest, variants: Sequence[Variant]) -> Iterator[RenderableType]:
    if any(variant.measurements for variant in variants):
        yield lines("", f"Next, {'train' if manifest.trains else 'run'} it on your own data:")
        if manifest.model.generation:
            yield command("accelc", "generate", folder, *example_arguments(manifest.model))
        elif manifest.trains:
            yield command("accelc", "train", folder, "--data", "DATA.npz", "-o", "weights.safetensors")
        else:
            files = (file for key, file in _FILES_BY_PREPROCESSING.items() if key in manifest.model.preprocessing)
            yield command("accelc", "run", folder, "--inputs", next(files, "INPUTS.npz"))
    for target in dict.fromkeys(variant.target for variant in variants if not variant.measurements):
        yield lines(f"Next, tune it on a machine that has a device for {target}:")
        yield command("accelc", "tune", folder, "--target", target)


def _default(measured: Measurements) -> Outcome | None:
    return next((item for item in (measured.winner, *measured.finalists) if item.over_default == BASELINE), None)


def _precision(outcome: Outcome) -> str:
    """A manifest has it only in the label."""
    return next((word for word in outcome.label.split(", ") if word in PRECISIONS), "fp32")


def _on_same_device(manifest: Manifest, variant: Variant) -> list[Variant]:
    return [other for other in manifest.variants if (other.target, other.device) == (variant.target, variant.device)]


def _choice(manifest: Manifest, variant: Variant) -> str:
    part = manifest.export_of(variant).part
    alike = [other for other in _on_same_device(manifest, variant) if manifest.export_of(other).part == part]
    group, in_fp32 = ([other for other in alike if other.precision == name] for name in (variant.precision, "fp32"))
    if proven_gain(group, in_fp32):
        return "`load` takes it in place of fp32."
    return f"It is not faster {'at every shape' if variant.beats_fp32 else 'beyond noise'}, so `load` takes fp32."


def _narrowing(precision: str, narrowing: Narrowing) -> str:
    line = f"Layers: {narrowing.narrow_layers} in {precision}, and {len(narrowing.float_layers)} left in fp32."
    if verdict := narrowing.verdict:
        line += f" Judged by {verdict.metric} on {verdict.batches} held-out batches of {', '.join(verdict.outputs)}: "
        line += f"{'; '.join(figure.text for figure in verdict.figures)}."
    elif found := narrowing.agreement:
        line += f" On held-out samples, top-1 agrees with fp32 on {found.agreed} of {found.rows}"
        line += f", and on {found.confident_agreed} of the {found.confident_rows} where fp32 is confident."
    return line


def _recipe(training: Training) -> str:
    recipe = training.recipe
    numbers = {"lr": recipe.lr, "momentum": recipe.momentum, "weight decay": recipe.weight_decay, "clip": recipe.clip}
    numbers |= {"clip norm": recipe.clip_norm, "label smoothing": recipe.label_smoothing}
    numbers |= {
        name: count for name, count in (("accumulate", recipe.accumulate), ("groups", len(recipe.groups))) if count > 1
    }
    parts = [
        f"loss {recipe.loss}{' with class weights' * bool(recipe.class_weights)}",
        recipe.optimizer,
        *(f"{name} {x:g}" for name, x in numbers.items() if x),
    ]
    return f"A training step of {len(training.trained)} weights: {', '.join(parts)}."
