"""A graph starts afresh in each call, which is right only if none of the model's results depends on an earlier call."""

import warnings

from accelc.runtime.compare import compare
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.sources.framework import FrameworkModel
from accelc.sources.layouts import Layout
from accelc.sources.samples import generated_sample, run_sample

_MOST_NAMES = 4
_ROUNDING = 1e-6


def require_no_state(model: FrameworkModel, layout: Layout) -> None:
    """What a call changes to no effect, such as a count or a copy of its last result, earns only a warning."""
    with model.running() as run:
        first = generated_sample(run, layout, 1, {})
    if not (names := model.changed_by_a_call(first.inputs)):
        return
    with model.running() as run:
        generated_sample(run, layout, 2, {})
        later = [run_sample(run, layout, first.inputs).outputs for _ in range(3)]
    listed, more = ", ".join(map(repr, names[:_MOST_NAMES])), len(names) - _MOST_NAMES
    listed += f" and {more} more" * (more > 0)
    if compare(later, [first.outputs] * len(later), _ROUNDING).problem:
        raise InputError(
            f"The model keeps state from one call to the next, in {listed}, and a compiled model would lose it.",
            "Make the state an input and an output, and pass each call's to the next.",
        )
    message = f"Each call changes {listed} in the model, and the compiled model keeps no such state."
    warnings.warn(f"{message} No result was seen to depend on it.", AccelcWarning, 2)
