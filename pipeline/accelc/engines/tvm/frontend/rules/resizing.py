"""Which elements, with which weights, a Resize takes for each place along one axis."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, optional_operand
from accelc.runtime.tensors import Array

from ..planner import Planner, require
from ..values import shape_of

Table = tuple[Array, Array | None]
"""For each place along an axis, the indices of its taps, and their weights if there are several."""

_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


def scales_of(planner: Planner, node: ir.Node) -> Array:
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    require(mode in _COORDINATES, f"the coordinate modes {', '.join(_COORDINATES)}")
    old, new = planner.view(node.inputs[0]).shape, shape_of(node.outputs[0])
    scales, axes = np.divide(new, old).astype(np.float32), list(attribute(node, "axes", range(len(old))))
    if (given := optional_operand(node, 2)) is not None and planner.constant(given).size:
        scales[axes] = planner.constant(given)
    elif (policy := attribute(node, "keep_aspect_ratio_policy", "stretch")) != "stretch":
        wanted = planner.constant(node.inputs[3]) / np.take(old, axes)
        scales[axes] = wanted.min() if policy == "not_larger" else wanted.max()
    return scales


def table_of(node: ir.Node, old: int, new: int, scale: np.float32) -> Table:
    mode, places = attribute(node, "mode", "nearest"), _places(node, old, new, scale)[:, None]
    if mode == "nearest":
        rounded = {
            "ceil": np.ceil(places),
            "floor": np.floor(places),
            "round_prefer_ceil": np.floor(places + 0.5),
            "round_prefer_floor": np.ceil(places - 0.5),
        }
        return rounded[attribute(node, "nearest_mode", "round_prefer_floor")].clip(0, old - 1), None
    narrowing = min(float(scale), 1) if attribute(node, "antialias", 0) else 1
    reach = int(np.ceil((1 if mode == "linear" else 2) / narrowing))
    indices = np.floor(places) + np.arange(1 - reach, 1 + reach)
    distances, a = np.abs(indices - places) * narrowing, attribute(node, "cubic_coeff_a", -0.75)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distances), a * np.polyval([1, -5, 8, -4], distances.clip(1, 2))
    weights = np.maximum(1 - distances, 0) if mode == "linear" else np.where(distances <= 1, near, far)
    if attribute(node, "exclude_outside", 0):
        weights *= (indices >= 0) & (indices < old)
    if narrowing < 1:
        indices, weights = _without_idle_taps(indices, weights)
    return indices.clip(0, old - 1), weights / weights.sum(1, keepdims=True)


def _places(node: ir.Node, old: int, new: int, scale: np.float32) -> Array:
    """Where each place of the result lies in the source. In float32, so that ties fall as in other engines."""
    mode, places = attribute(node, "coordinate_transformation_mode", "half_pixel"), np.arange(new, dtype=np.float32)
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and new == 1):
        return places * (old - 1) / max(new - 1, 1)
    if mode == "half_pixel_symmetric":
        return (old - new / scale) / 2 + (places + 0.5) / scale - 0.5
    return places / scale if mode == "asymmetric" else (places + 0.5) / scale - 0.5


def _without_idle_taps(indices: Array, weights: Array) -> tuple[Array, Array]:
    """Taps without weight share the heaviest tap's work. Else they would bring in a NaN from outside the window."""
    heaviest = weights.argmax(1, keepdims=True)
    shares = (weights == 0) | (np.arange(weights.shape[1]) == heaviest)
    each = weights.max(1, keepdims=True) / shares.sum(1, keepdims=True)
    return np.where(shares, np.take_along_axis(indices, heaviest, 1), indices), np.where(shares, each, weights)
