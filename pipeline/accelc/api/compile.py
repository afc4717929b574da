"""`accelc.compile` and `accelc.tune`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelc.api.load import Artifact
from accelc.artifact.commit import earlier_manifest
from accelc.artifact.exports import read_export
from accelc.artifact.pack import editing
from accelc.artifact.write import write_artifact
from accelc.data.scaling import Scaling
from accelc.engines.tvm.architectures import by_target, target_of
from accelc.generation.options import GenerationOptions
from accelc.measure.trials import is_loaded_alone
from accelc.precision.choice import MetricRequest
from accelc.precision.user_metric import UserFunction
from accelc.runtime.errors import AccelcError, InputError, file_errors
from accelc.runtime.manifest import Manifest, ModelInfo, read_manifest
from accelc.sources.export import Export
from accelc.sources.options import SourceOptions
from accelc.sources.source import Source
from accelc.support import progress
from accelc.targets.survey import Survey
from accelc.training.options import TrainingOptions
from accelc.tuning.logs import Logs
from accelc.tuning.options import DEFAULT_LOGS, TuningOptions, tuning_options
from accelc.tuning.sites import Site, select_for_artifact, select_targets
from accelc.tuning.spaces import PrecisionRequest, judged_by
from accelc.tuning.tuner import Tuner
from accelc.tuning.variants import NewVariant

PathLike = str | os.PathLike[str]


def compile(
    model: object,
    example_inputs: object = None,
    *,
    target: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    engine: str | None = None,
    provider: str | None = None,
    arch: str | Sequence[str] = (),
    threads: int | None = None,
    winograd: bool | None = None,
    require_device: bool = False,
    budget: str | float = "60s",
    trial_timeout: str | float = "10m",
    logs: PathLike = DEFAULT_LOGS,
    fresh: bool = False,
    weights: PathLike | None = None,
    random_weights: bool = False,
    trust: bool = False,
    shape: str | Sequence[str] = (),
    batch: int | str | Sequence[int] | None = None,
    dynamic: str | Sequence[str] = (),
    inputs: PathLike | None = None,
    scale: str | float | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    tokenizer: PathLike | None = None,
    precision: str = "fp32",
    calibration: PathLike | None = None,
    metric: str | UserFunction | None = None,
    tolerance: float | None = None,
    train: bool = False,
    loss: str | Callable[..., Any] | None = None,
    optimizer: object = None,
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    freeze: str | Sequence[str] = (),
    clip: float | None = None,
    clip_norm: float | None = None,
    accumulate: int | None = None,
    class_weights: str | Sequence[float] | None = None,
    label_smoothing: float | None = None,
    generate: bool = False,
    context: int | None = None,
    fleet: str | None = None,
    credentials: PathLike | None = None,
) -> Artifact:
    """Exports a model, finds the fastest correct way to run it on each target, and writes that as an artifact.

    Args:
        model: A live PyTorch or Keras model or `tf.function`, or anything that `accelc compile` takes as MODEL.
        example_inputs: For a live model, its arguments: one tensor, a tuple, or a dict by name.
        target: One or several, such as "cpu" or "dml:1". By default, every target with real hardware here.
        out: The artifact's folder, by default `artifacts/<model>`, with `-train` or `-generate` after it. Other
            variants of the same model in it are kept.
        engine: Lets only this engine compete.
        provider: Lets only this provider compete.
        arch: Further architectures to carry accelc's own kernels for, such as "neon", "gfx1100" or "sm_89", whether or
            not such a device is here. Each goes to the target that it belongs to.
        threads: How many to tune for on the CPU. By default, as many as this process has cores for.
        winograd: Whether accelc's own kernels may use Winograd's convolution, which spreads a NaN or a "no data" value
            to pixels that should not see it. By default they may, unless a sample has such a pixel.
        require_device: Fails where a target's device is absent, instead of writing a prepared variant.
        budget: Search time for each target, in seconds or as "10m". Time already in the logs counts.
        trial_timeout: How long one step of a trial may take before its worker is killed.
        logs: The folder of tuning logs.
        fresh: Ignores all logs, the shipped ones too.
        weights: A file of weights to load into the model.
        random_weights: Uses seeded weights, and downloads none.
        trust: Allows pickled modules and a hub's own code to run.
        shape: Input shapes, such as "1x3x224x224" or "x=1x3x224x224".
        batch: Batch sizes, each of which gets a tuned variant.
        dynamic: Axes that may vary, such as "x:0" or "x:0=1..64".
        inputs: A file or folder of real samples to check on, in place of generated ones.
        scale: With `mean` and `std`, turns a pixel of 0 to 255 into `(pixel * scale - mean) / std`, wherever the
            artifact is given images. By default each is the model's own.
        mean: One number, or one for each channel.
        std: The same.
        tokenizer: A `tokenizer.json` or its folder, for a model that does not come with its own.
        precision: "fp16", "bf16", "int8", "w8" or "w4" adds a variant in that precision, which `load` takes if it is
            faster than fp32. "auto" tries the first three, or fp16 and w8 for a generator, and keeps those that are.
            A training step takes only "fp16" and "bf16", for its products.
        calibration: A file or folder of real samples, which int8 needs and w8 and w4 gain from. Some of them only
            judge the result. For a generator, it is text or sound.
        metric: What judges a reduced precision: "top1", "cosine", "kl", "detections", "FILE.py:NAME", or a function
            of fp32's outputs and its own. "cosine=0.995" sets the bound. By default, the one that fits the outputs.
        tolerance: The largest error allowed, relative to the scale of its channel; by default 1e-4 for fp32, 0.03
            for fp16, 0.1 for bf16, 0.25 for int8 and w8, and 0.75 for w4. With a reduced `precision`, it is the bound
            for that and not for fp32.
        train: Compiles a whole training step, for `load_trainer`. The next eleven arguments are its recipe.
        loss: "cross-entropy" (the default), "mse", "bce", or "model" for the model's own scalar output. Or a
            function or module of the first output and the labels, or "FILE.py:NAME" for one.
        optimizer: "sgd", "adam" (the default), "adamw" or "rmsprop", with the source framework's formulas. Or one of
            those as the framework's own object, with its groups and settings, or "model" for a Keras model's own.
        lr: The learning rate of a step that is given none; 0.001 by default, and 0.01 for SGD.
        momentum: For Adam and AdamW, the first beta.
        weight_decay: As the source framework's optimiser applies it.
        freeze: Patterns such as "layer1.*", for weights that stay as they are.
        clip: Keeps each trained weight between minus and plus this. It does not clip gradients.
        clip_norm: Scales all the gradients down together, to at most this length.
        accumulate: Updates the weights only every so many steps, by the mean of their gradients.
        class_weights: For cross-entropy, one number for each class.
        label_smoothing: For cross-entropy, the share of each label that is spread over all classes.
        generate: Compiles a Transformers model or a diffusers pipeline for `load_generator`. It needs no example.
        context: The most tokens of a prompt and its reply together. By default the model's own, up to 4,096.
        fleet: The address of a Dask scheduler, whose machines then run the trials in place of this one.
        credentials: The folder that `accelc fleet init` made.

    Raises:
        AccelcError: With what is wrong and what to do. An earlier artifact in `out` is still whole. If only some
            targets fail, the variants of the others are written first.
    """
    from accelc.generation.source import open_generation
    from accelc.sources.options import parse_batch
    from accelc.sources.source import open_source
    from accelc.training.source import open_training

    real_samples = None if calibration is None else Path(calibration)
    request = PrecisionRequest.of(precision, real_samples, tolerance, metric, generate, train)
    in_fp32 = None if request.reduced else tolerance  # a bound that suits int8 would let anything pass in fp32
    options = tuning_options(
        engine, provider, budget, trial_timeout, logs, fresh, in_fp32, several(arch), winograd, threads
    )
    training = TrainingOptions(
        loss,
        optimizer,
        lr,
        momentum,
        weight_decay,
        several(freeze),
        clip,
        class_weights,
        label_smoothing,
        clip_norm,
        accumulate,
    )
    if not train:
        training.require_none()
    open_model = partial(open_training, training=training, reduced=request.reduced) if train else open_source
    if generate:
        if train:
            raise InputError("--train and --generate cannot be used together.", "Each makes an artifact of its own.")
        generation = GenerationOptions(context, bool(request.reduced), request.calibration)
        open_model = partial(open_generation, generation=generation)
    elif context is not None:
        raise InputError("--context is for use with --generate.")
    source_options = SourceOptions(
        weights=None if weights is None else Path(weights),
        random_weights=random_weights,
        trust=trust,
        shapes=several(shape),
        batch=()
        if batch is None
        else parse_batch(str(batch) if isinstance(batch, int | str) else ",".join(map(str, batch))),
        dynamic=several(dynamic),
        inputs=None if inputs is None else Path(inputs),
        tolerance=options.tolerance,
        # A short deadline is meant for trials, and should not cut off a download or an export.
        timeout=max(options.trial_timeout, SourceOptions.timeout),
        scaling=Scaling.of(scale, mean, std),
        tokenizer=None if tokenizer is None else Path(tokenizer),
    )
    with file_errors(), open_site(fleet, credentials) as site, ThreadPoolExecutor(1) as background:
        if out is not None:
            earlier_manifest(Path(out), options.logs)
        names = several(target or ())
        progress.step("Looking for devices")
        surveys = background.submit(select_targets, names, options, require_device, site)
        if (
            fleet or engine or provider or arch or set(names) - {"cpu"}
        ):  # what may be refused is, before the model loads
            surveys.result()
        with closing(open_model(model, example_inputs, source_options)) as source:
            name = source.info.name + "-train" * train + "-generate" * generate
            folder = Path("artifacts", name) if out is None else Path(out)
            earlier_manifest(folder, options.logs)
            return tune_into(folder, source.info, source.exports, surveys.result(), site, options, source, request)


def tune(
    artifact: PathLike,
    *,
    target: str | Sequence[str] | None = None,
    engine: str | None = None,
    provider: str | None = None,
    arch: str | Sequence[str] = (),
    threads: int | None = None,
    winograd: bool | None = None,
    require_device: bool = False,
    budget: str | float = "60s",
    trial_timeout: str | float = "10m",
    logs: PathLike = DEFAULT_LOGS,
    fresh: bool = False,
    metric: str | UserFunction | None = None,
    tolerance: float | None = None,
    fleet: str | None = None,
    credentials: PathLike | None = None,
) -> Artifact:
    """Tunes an artifact on this machine, without its source model. The arguments are those of `compile`.

    By default it tunes each of the artifact's targets whose device is here, to the tolerance it was compiled with.
    A target keeps the architectures that it has code for, unless `arch` names others or `engine` rules them out.
    A `metric` judges its reduced precisions anew, on the few samples that it keeps.
    """
    request = None if metric is None else MetricRequest.of(metric)
    with file_errors(), open_site(fleet, credentials) as site, editing(artifact) as folder:
        manifest = read_manifest(folder)
        if tolerance is None:
            tolerance = next((old.tolerance for old in reversed(manifest.variants) if not old.reduction), None)
        if winograd is None and any(old.winograd_allowed is False for old in manifest.variants):
            winograd = False
        options = tuning_options(
            engine, provider, budget, trial_timeout, logs, fresh, tolerance, several(arch), winograd, threads
        )
        progress.step("Looking for devices")
        if target:
            surveys = select_targets(several(target), options, require_device, site)
        else:
            surveys = select_for_artifact(manifest, options, require_device, site)
        options = replace(options, architectures=_further_architectures(manifest) | dict(options.architectures))
        exports = [read_export(folder, manifest, stored) for stored in manifest.exports]
        if request:
            timeout = max(options.trial_timeout, SourceOptions.timeout)
            exports = [judged_by(request, export, manifest.model, timeout) for export in exports]
        return replace(tune_into(folder, manifest.model, exports, surveys, site, options), path=Path(artifact))


def tune_into(
    folder: Path,
    model: ModelInfo,
    exports: Sequence[Export],
    surveys: Sequence[Survey],
    site: Site,
    options: TuningOptions,
    source: Source | None = None,
    request: PrecisionRequest | None = None,
) -> Artifact:
    logs = Logs(options.logs, options.fresh)
    options = replace(options, budget=options.budget / len(exports))
    variants: list[NewVariant] = []
    failures: list[AccelcError] = []
    if source and source.worker and any(is_loaded_alone(export.graph.files) for export in exports):
        progress.step(f"The model is too large to hold twice, so {model.framework} itself is not timed")
        source.close()
        source = None
    with tempfile.TemporaryDirectory(prefix="accelc-") as workspace:
        for export in exports:
            if request:
                export = request.applied_to(export, surveys, model, Path(workspace), options.trial_timeout, options)
            tuner = Tuner(model.name, export, source, Path(workspace), logs, options)
            for survey in surveys:
                try:
                    made = site.variants_for(tuner, survey)
                    variants += [new for new in made if request is None or request.keeps(new.variant)]
                except AccelcError as error:
                    failures.append(error)
        if not (variants := _with_every_part(variants, exports)):
            raise failures[0]
        progress.step(f"Writing {folder}")
        manifest = write_artifact(folder, model, exports, variants, options.logs)
    if failures:
        lines = [*dict.fromkeys(error.message for error in failures), f"{folder} has the variants that did work."]
        raise type(failures[0])("\n".join(lines), failures[0].hint) from failures[0]
    return Artifact(folder, manifest, tuple(new.variant for new in variants))


def _with_every_part(variants: Sequence[NewVariant], exports: Sequence[Export]) -> list[NewVariant]:
    """A generator is of no use on a target where one of its networks failed."""
    made = [(new.variant.target, new.variant.shapes) for new in variants]
    parts = [export.signature.shapes for export in exports if export.part]
    return [new for new in variants if all((new.variant.target, shapes) in made for shapes in parts)]


def _further_architectures(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """By target, those that variants have code for beside their own device's."""
    names = []
    for variant in manifest.variants:
        device = variant.tuned_on
        own = {device.gpu.architecture} if device and device.gpu else set()
        if variant.features:  # a CPU's own code and AVX2's come with the winner, and were not asked for
            own = {*variant.architectures[:1]} | ({"avx2"} if variant.architectures[:1] == ("avx512",) else set())
        names += [name for name in variant.architectures if name not in own and target_of(name)]
    return by_target(names)


def several(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


@contextmanager
def open_site(fleet: str | None, credentials: str | os.PathLike[str] | None) -> Iterator[Site]:
    if fleet is None:
        if credentials is not None:
            raise InputError("--credentials is for use with --fleet.")
        yield Site()
        return
    from accelc.fleet.site import open_fleet

    with open_fleet(fleet, None if credentials is None else Path(credentials)) as site:
        yield site
