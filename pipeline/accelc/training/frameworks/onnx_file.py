"""An ONNX file, which has no framework to train it. Its own operators vouch for the loss and for its slope."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, nodes_of, operand
from accelc.graph.reference import in_this_process
from accelc.graph.store import save_graph
from accelc.runtime.errors import AccelcWarning, CheckError, InputError
from accelc.runtime.functions import Resident, only
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.check import TIMING_LR, Observations, Steps, follow, probe_gradients
from accelc.runtime.training.recipe import LOSS, ROWS, SEED, WEIGHT, seed_of
from accelc.runtime.training.step import Stepper, filled
from accelc.sources.layouts import Layout
from accelc.sources.onnx.model import OnnxFile
from accelc.training.network import Network, OwnLoss, as_for_training
from accelc.training.options import TrainingOptions
from accelc.training.reference import StepPlan
from accelc.training.step import build_forward, build_step

_CHANGES_OF_LOSS = (3e-2, 3e-3, 3e-4)
"""As shares of it. Over a long distance the slope changes, and over a short one rounding hides it."""
_SLOPE_TOLERANCE = 0.03
_LOSS_TOLERANCE = 1e-4
_LAYERS = ("Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "MatMul", "PRelu", "Transpose")


class OnnxTraining:
    def __init__(self, source: OnnxFile, folder: Path) -> None:
        self._source, self._folder = source, folder

    def completed(self, options: TrainingOptions) -> TrainingOptions:
        if options.has_own_optimizer:
            raise InputError("An ONNX file has no framework, and so takes an optimiser only by name.")
        return options

    def own_loss(self, loss: object, shape: tuple[int, ...]) -> OwnLoss:
        raise InputError("An ONNX file has no framework, and so takes a loss only by name.")

    def takes_gradients(self, layout: Layout) -> bool:
        return False

    def network(self, layout: Layout, example: Arrays) -> Network:
        conversion = self._source.convert(layout, example)
        model = as_for_training(conversion.model, conversion.parameters)
        weights = {
            name: np.array(value.const_value.numpy())
            for name, value in model.graph.initializers.items()
            if name in conversion.parameters and value.const_value is not None
        }
        norms = [node for node in nodes_of(model, "BatchNormalization") if operand(node, 3).name in weights]
        statistics = {operand(node, index).name for node in norms for index in (3, 4)}
        momenta = {str(operand(node, 3).name): 1 - attribute(node, "momentum", 0.9) for node in norms}
        parameters = tuple(name for name, array in weights.items() if name not in statistics and not _is_mask(array))
        return Network(model, weights, parameters, momenta)

    def reference(self, network: Network, plan: StepPlan) -> "OnnxReference":
        initializers = network.model.graph.initializers
        if doubtful := [name for name in plan.training.trained if _may_be_a_constant(initializers[name])]:
            message = "An ONNX file does not say which tensors are weights."
            message += f" These will be trained: {', '.join(doubtful)}."
            warnings.warn(f"{message} If one is a constant, --freeze it.", AccelcWarning, 2)
        return OnnxReference(network, plan, self._folder)


class OnnxReference:
    """The step graph itself, on an engine that changes nothing in it."""

    def __init__(self, network: Network, plan: StepPlan, folder: Path) -> None:
        self._network, self._training, self._folder = network, plan.training, folder
        self._step = save_graph(build_step(network, self._training.recipe, self._training.batch).model, folder)
        self._is_vouched_for = False
        self._timed = ExitStack()
        """Holds what is timed, for as long as the model is held."""

    def follow(self, weights: Arrays, steps: Steps) -> Observations:
        with in_this_process(self._step) as device:
            if not self._is_vouched_for:
                self._vouch(Stepper(self._training, device), weights, steps[0][0])
            return follow(_OtherFilling(self._training, device), weights, steps)

    def stepping(self, weights: Arrays, batch: Arrays) -> Callable[[], object]:
        """With ONNX Runtime's default settings, for a fair baseline."""
        stepper = Stepper(self._training, self._timed.enter_context(in_this_process(self._step, settings={})))
        stepper.start(weights)
        return partial(stepper.step, batch, 1, TIMING_LR)

    def _vouch(self, stepper: Stepper, weights: Arrays, batch: Arrays) -> None:
        training = self._training
        gradients = probe_gradients(stepper, weights, batch)
        stepper.start(weights)
        loss = stepper.step(batch, 1, TIMING_LR)
        model = build_forward(self._network, training.recipe, training.batch, training.criterion)
        with in_this_process(save_graph(model, self._folder)) as forward:
            feeds = filled(batch, training.batch) | {SEED: seed_of(1)}
            loss_at = partial(_loss_at, forward, model, feeds, weights, gradients)
            if abs((own := loss_at(0.0)) - loss) > _LOSS_TOLERANCE * max(abs(own), 1.0):
                raise CheckError(
                    f"The training step's loss is {loss:.6g}, and the file's own operators give {own:.6g}."
                )
            slope = sum(float(np.square(gradient, dtype=np.float64).sum()) for gradient in gradients.values())
            distances = [share * max(abs(loss), 0.1) / slope for share in _CHANGES_OF_LOSS if slope]
            ratios = [(loss_at(distance) - loss_at(-distance)) / (2 * distance * slope) for distance in distances]
        if ratios and not any(abs(ratio - 1) < _SLOPE_TOLERANCE for ratio in ratios):
            nearest = min(ratios, key=lambda ratio: abs(ratio - 1))
            raise CheckError(
                f"Along the step's gradient, the file's own loss changes {nearest:.3g} times as fast as it should."
            )
        self._is_vouched_for = True


def _is_mask(array: Array) -> bool:
    """Infinite somewhere, or a table of zero and one other value."""
    if not np.isfinite(array).all():
        return True
    others = array[array != 0]
    return array.ndim > 1 and 0 < others.size < array.size and bool((others == others[0]).all())


def _may_be_a_constant(value: ir.Value) -> bool:
    """Such as an input's mean or a table of positions, as against a bias, a gain, a kernel or an embedding."""
    is_layers = any(node.op_type in _LAYERS or node.op_type.endswith("Normalization") for node in value.consumers())
    return not is_layers and len(value.shape or ()) > 1


class _OtherFilling(Stepper):
    """Fills a short batch with other rows than a trainer does, which must make no difference."""

    def filled(self, batch: Arrays) -> dict[str, Array]:
        feeds = super().filled(batch)
        if not feeds[ROWS].all():
            positions = np.minimum(np.arange(self.training.batch), feeds[ROWS].sum(dtype=int) - 1)
            feeds |= {name: array[positions] for name, array in batch.items()}
        return feeds


def _loss_at(
    forward: Resident, model: ir.Model, feeds: Arrays, weights: Arrays, slope: Arrays, distance: float
) -> float:
    moved = {
        WEIGHT + name: np.asarray(array + distance * slope[name]) if name in slope else array
        for name, array in weights.items()
    }
    return float(forward.run(only({**feeds, **moved}, {str(value.name) for value in model.graph.inputs}))[LOSS].item())
