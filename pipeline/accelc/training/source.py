"""Opens any kind of model as a `Source` of training steps, each checked against the framework's own."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import onnx_ir as ir

from accelc.graph.analysis import index_limits, peak_bytes
from accelc.graph.reference import in_this_process
from accelc.graph.store import Graph, save_graph
from accelc.runtime.compare import Verdict
from accelc.runtime.errors import AccelcError, AccelcWarning, CheckError, EngineError, InputError
from accelc.runtime.files import atomic_write, write_arrays
from accelc.runtime.functions import MAIN, only
from accelc.runtime.manifest import Difference, Findings, ModelInfo
from accelc.runtime.memory import require_memory
from accelc.runtime.tensors import Arrays, Sample, Signature
from accelc.runtime.training.check import StepDriver, batch_of, drivers_of
from accelc.runtime.training.recipe import EVALUATION, SEED, Training
from accelc.runtime.training.scaling import LOSS_SCALE
from accelc.runtime.training.step import has_rows, rows_in
from accelc.sources.export import Export, Function
from accelc.sources.framework import FrameworkModel, model_errors
from accelc.sources.host import HostHandle, ModelHost
from accelc.sources.layouts import BATCH, Layout
from accelc.sources.onnx.model import OnnxFile
from accelc.sources.options import SourceOptions
from accelc.sources.origins import Origin
from accelc.sources.saved import Saved
from accelc.sources.source import Source, open_hosted
from accelc.sources.stress import Stress
from accelc.sources.unusual import unusual_inputs
from accelc.support import progress
from accelc.support.files import File
from accelc.training.criteria import own_labels
from accelc.training.frameworks.onnx_file import OnnxTraining
from accelc.training.network import Network, OwnLoss
from accelc.training.options import TrainingOptions
from accelc.training.reference import Reference, StepPlan, labelled, step_samples, without_room
from accelc.training.step import Step, build_forward, build_step
from accelc.training.unusual import unusual_steps

PATCHES = "patches"
"""The form of a step in which convolutions are matrix products."""
_USUAL_BATCH = 32
_RATES = (0.001, 1.0, 0.5)
"""Of the steps that are checked, as shares of the recipe's. The first hardly moves, so the second is judged closely."""


def open_training(
    model: object,
    example_inputs: object | None,
    options: SourceOptions,
    training: TrainingOptions,
    reduced: Sequence[str] = (),
) -> Source:
    """`model` is a MODEL argument, which is loaded in a worker, or a live model, which is left as it was."""
    if options.dynamic:
        raise InputError("--dynamic cannot be used with --train.", "A step has fixed shapes, and takes short batches.")
    if isinstance(model, str | Path) and not all(
        isinstance(each, str | None) for each in (training.loss, training.optimizer)
    ):
        raise InputError(
            "A loss or an optimiser can be an object only if the model is one.", "Give a loss as FILE.py:NAME."
        )
    return open_hosted(
        model, example_inputs, options, partial(TrainingHost, training=training, reduced=reduced), _checked_step
    )


def _checked_step(host: HostHandle["TrainingHost"], info: ModelInfo, index: int) -> Export:
    if index == 0:
        progress.step(f"Making the training step of {info.name}, and checking it against {info.framework}")
    return host.call(TrainingHost.export_step, index)


class Trainable(Protocol):
    def completed(self, options: TrainingOptions) -> TrainingOptions:
        """With the groups of the framework's own optimiser, if one is asked for."""

    def own_loss(self, loss: Callable[..., Any], shape: tuple[int, ...]) -> OwnLoss:
        """For a first output of this shape. The reference then uses it too."""

    def takes_gradients(self, layout: Layout) -> bool:
        """Whether the model differentiates something itself. This explains a failure, and so raises none of its own."""

    def network(self, layout: Layout, example: Arrays) -> Network: ...

    def reference(self, network: Network, plan: StepPlan) -> Reference: ...


class TrainingHost(ModelHost):
    def __init__(
        self,
        origin: Origin,
        example: object,
        options: SourceOptions,
        training: TrainingOptions,
        reduced: Sequence[str] = (),
    ) -> None:
        super().__init__(origin, example, options)
        self._layouts = [_for_training(layout, options) for layout in self._layouts]
        self._trainable = _trainable(self._model, self._cache.folder)
        self._training, self._reduced = training.with_loss_loaded(), reduced
        self._references: dict[int, tuple[Reference, Arrays]] = {}
        self._timed: dict[int, Callable[[], object]] = {}

    def export_step(self, index: int, may_reuse: bool = True) -> Export:
        """Raises `CheckError` unless the step does what the framework's own does."""
        try:
            return self._export_step(index, may_reuse)
        except AccelcError as error:
            if self._trainable.takes_gradients(self._layouts[index]):
                raise InputError(
                    "The model takes a gradient, as a gradient penalty does, and a step cannot differentiate that.",
                    'In PyTorch, use torch.compile(backend="accelc"), and call the model itself for that one term.',
                ) from error
            raise

    def _export_step(self, index: int, may_reuse: bool) -> Export:
        unchecked, framework = self.export(index, may_reuse), self._model.framework
        inference, layout = unchecked.export, unchecked.layout
        gives_loss = any(not spec.shape and spec.dtype.kind == "f" for spec in inference.signature.outputs)
        options = self._trainable.completed(self._training)
        recipe = options.recipe(framework == "Keras", gives_loss)
        inputs = [self._complete(sample.inputs) for sample in inference.samples]
        network = self._trainable.network(layout, {item.name: inputs[0][item.name] for item in layout.inputs})
        if callable(options.loss):
            scores = inference.signature.outputs[0]
            network = replace(network, loss=self._trainable.own_loss(options.loss, tuple(map(int, scores.shape))))
        step = build_step(network, recipe, rows_in(inputs[0]))
        batches = [labelled(feeds, recipe, step.criterion, seed) for seed, feeds in enumerate(inputs)]
        export = self._stored(layout, network, step, inference, batches)
        weights = only(network.weights, network.weights.keys() - network.aliases.keys())
        verdict = _verdict(export.functions[EVALUATION], weights, self._options.tolerance)
        if verdict.problem and unchecked.was_cached:  # the model depends on something that its fingerprint does not see
            return self._export_step(index, may_reuse=False)
        if verdict.problem:
            hint = "Compiling without --train shows the first node that diverges."
            raise CheckError(f"The export does not match {framework}: {verdict.problem}.", hint)
        unreached = tuple(sorted({*network.unfrozen(recipe)} - {*step.trained}))
        plan = StepPlan(_training_of(export).as_checked(), step.draws, unreached)
        self._references[step.batch] = self._trainable.reference(network, plan), weights
        # Generated batches come first, since the example's one row may have been repeated to fill its own.
        export = self._with_samples(export, batches if self._options.inputs else batches[::-1])
        unusual = unusual_inputs([Sample(feeds, {}) for feeds in inputs], network.model)
        unusual = {kind: labelled(feeds, recipe, step.criterion, 0) for kind, feeds in unusual.items()}
        steps = dict(unusual_steps(unusual, step.batch, partial(self._step_on, export)))
        agreed = {kind: each for kind, each in steps.items() if isinstance(each, Sample)}
        differences = tuple(Difference(kind, each) for kind, each in steps.items() if isinstance(each, str))
        for precision in self._reduced:
            training, graph = _training_of(export).in_precision(precision), export.graph
            if LOSS_SCALE in training.step_inputs:
                graph = self._saved(build_step(network, recipe, step.batch, scaled=True).model)
            function = Function(graph, tuple(without_room(export.samples, weights)), StepDriver(training))
            export = replace(export, to_narrow=export.to_narrow | {precision: function})
        return export.with_main(replace(export.main(), unusual=agreed).with_findings(Findings(differences=differences)))

    def saved(self, feeds: Arrays, xla: bool) -> Saved:
        batch = batch_of(self._complete(feeds))
        reference, weights = self._references[rows_in(batch)]
        return cast(Saved, cast(Any, reference).saved(weights, batch, xla))

    @contextmanager
    def _timed_call(self, held: int) -> Iterator[Callable[[], object]]:
        """A whole step, from a NumPy batch to the loss and the updated weights."""
        if held not in self._timed:
            batch = batch_of(self._held[held])
            reference, weights = self._references[rows_in(batch)]
            self._timed[held] = reference.stepping(weights, batch)
        yield self._timed[held]

    def _stored(
        self, layout: Layout, network: Network, step: Step, inference: Export, batches: Sequence[Arrays]
    ) -> Export:
        """As yet without its samples."""
        needed = peak_bytes(step.model) + sum(map(_bytes, step.model.graph.inputs))
        require_memory(f"A training step on {layout}", needed, "Give a smaller shape or batch.")
        evaluating = replace(network, model=inference.graph.load(), momenta={})
        forward = build_forward(evaluating, step.recipe, step.batch, step.criterion)
        training = _described(network, step, forward)
        if SEED in training.evaluation_inputs:
            raise InputError(
                "The model draws random numbers even when it is not training, so nothing can be checked against it.",
                "Draw them only `if self.training`, or make them an input.",
            )
        used = {*training.step_inputs, *training.evaluation_inputs}
        specs = tuple(spec for spec in (*layout.specs, step.criterion.labels) if spec and spec.name in used)
        if not has_rows(specs, step.batch):
            training = replace(training, smallest_batch=step.batch)
        forms = {}
        if any(node.op_type in ("Conv", "ConvTranspose") for node in step.model.graph):
            forms[PATCHES] = self._saved(build_step(network, step.recipe, step.batch, patches=True).model)
        evaluations = (Sample(only(batches[index], used), inference.samples[index].outputs) for index in range(2))
        drivers = drivers_of(training)
        functions = {
            MAIN: Function(self._saved(step.model), (), drivers[MAIN], forms),
            EVALUATION: Function(self._saved(forward), tuple(evaluations), drivers[EVALUATION]),
        }
        signature = Signature(specs, inference.signature.outputs)
        return Export(functions, signature, self._saved_weights(network.weights), needed, training=training)

    def _with_samples(self, export: Export, batches: Sequence[Arrays]) -> Export:
        """The second step has a short batch. If that alone fails, the artifact takes only full ones."""
        training = _training_of(export)
        full = list(islice(cycle(batches), len(_RATES)))
        if training.smallest_batch == training.batch:
            return self._checked(export, full)
        rows = max(training.smallest_batch, training.batch * 3 // 4)
        try:
            return self._checked(export, [full[0], {name: array[:rows] for name, array in full[1].items()}, full[2]])
        except (CheckError, InputError) as error:
            export = self._checked(replace(export, training=replace(training, smallest_batch=training.batch)), full)
            message = f"This model trains only on full batches of {training.batch}. With {rows} rows: {error.message}"
            warnings.warn(message, AccelcWarning, 2)
            return export

    def _checked(self, export: Export, batches: Sequence[Arrays]) -> Export:
        export, verdict = self._followed(export, batches, self._options.tolerance)
        if verdict.problem:
            raise CheckError(
                f"The training step does not match {self._model.framework}: {verdict.problem}.",
                "Look for custom gradients, hooks, and state that the model changes as it runs. "
                "If the difference is only rounding, raise --tolerance.",
            )
        return export

    def _step_on(self, export: Export, batch: Arrays) -> Sample | str:
        try:
            export, verdict = self._followed(export, [batch], Stress.bound(self._options.tolerance))
        except (CheckError, EngineError) as error:
            return error.message.rstrip(".")
        return verdict.problem or export.samples[0]

    def _followed(self, export: Export, batches: Sequence[Arrays], tolerance: float) -> tuple[Export, Verdict]:
        """With the framework's steps on these batches as its samples."""
        training = _training_of(export)
        reference, weights = self._references[training.batch]
        steps = [(batch, share * training.recipe.lr) for batch, share in zip(batches, _RATES, strict=False)]
        with model_errors(f"The model cannot be trained in {self._model.framework} itself"):
            export = export.with_samples(step_samples(reference, weights, training.trained, steps))
        return export, _verdict(export.main(), weights, tolerance)

    def _saved(self, model: ir.Model) -> Graph:
        return save_graph(model, self._cache.folder)

    def _saved_weights(self, weights: Arrays) -> File:
        path = self._cache.folder / "start.npz"
        with atomic_write(path) as partial:
            write_arrays(partial, weights)
        return File.at(path)


def _verdict(function: Function, weights: Arrays, tolerance: float) -> Verdict:
    with in_this_process(function.graph) as loaded:
        return function.driver.check(loaded, weights, function.samples, tolerance)


def _training_of(export: Export) -> Training:
    return cast(Training, export.training)


def _trainable(model: FrameworkModel, folder: Path) -> Trainable:
    """Imports no framework but the model's own."""
    if isinstance(model, OnnxFile):
        return OnnxTraining(model, folder)
    if model.framework == "PyTorch":
        from accelc.training.frameworks.pytorch import TorchTraining

        return TorchTraining(cast(Any, model))
    if model.framework == "Keras":
        from accelc.training.frameworks.keras import KerasTraining

        return KerasTraining(cast(Any, model))
    raise InputError(
        "accelc cannot train a SavedModel, a tf.function, a frozen graph or a .tflite file: none says how it trains.",
        "Give the Keras model, or its .keras file.",
    )


def _for_training(layout: Layout, options: SourceOptions) -> Layout:
    """Open axes are fixed, and nobody means to train on the one row of an example."""
    for name in layout.varying:
        layout = layout.changed(name, kind="free", range=None)
    axis = layout.batch
    if axis and (axis.size, axis.kind) == (1, "free") and not (options.batch or options.shapes):
        return layout.resized({BATCH: _USUAL_BATCH})
    return layout


def _described(network: Network, step: Step, forward: ir.Model) -> Training:
    return Training(
        step.recipe,
        step.criterion,
        step.batch,
        min(step.fewest_rows, step.batch),
        step_inputs=tuple(str(value.name) for value in step.model.graph.inputs),
        evaluation_inputs=tuple(str(value.name) for value in forward.graph.inputs),
        trained=step.trained,
        statistics=tuple(step.updates),
        aliases=network.aliases,
        counters={name: step.updates.get(mean, 0) for name, mean in network.counters.items()},
        index_limits=index_limits(network.model),
        own_labels=own_labels(network.model),
        keras_datasets=network.keras_datasets,
    )


def _bytes(value: ir.Value) -> int:
    return 4 * int(np.prod(value.shape.numpy())) if value.shape else 0
