"""An export with state that is no training step goes through the tuner, the artifact and the loader like any other."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import accelc
from accelc.artifact.verify import verify
from accelc.artifact.write import write_artifact
from accelc.graph.store import save_graph
from accelc.runtime.files import write_arrays
from accelc.runtime.functions import MAIN, Driver
from accelc.runtime.loading import Opener, in_this_process
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.tensors import Sample, Signature, TensorSpec
from accelc.sources.export import Export, Function
from accelc.support.files import File
from accelc.targets.registry import CPU
from accelc.targets.survey import survey
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.tuner import Tuner

FLOAT = np.dtype(np.float32)


def function(body, outputs, *calls):
    text = f'<ir_version: 10, opset_import: ["": 20]> f (float[1] x, float[1] total) => ({outputs}) {{ {body} }}'
    graph = save_graph(ir.from_proto(onnx.parser.parse_model(text)), Path("graphs").absolute())
    samples = tuple(Sample({"x": np.array([x], FLOAT)}, {"y": np.array([y], FLOAT)}) for x, y in calls)
    return Function(graph, samples, Driver(state_names=("total",)))


def running_total(*calls):
    write_arrays(Path("start.npz"), {"total": np.array([10], FLOAT)})
    add = function('y = Add(x, total) "next/total" = Add(total, x)', 'float[1] y, float[1] "next/total"', *calls)
    functions = {MAIN: add, "scaled": function("y = Mul(x, total)", "float[1] y", (2, 20), (3, 30))}
    signature = Signature((TensorSpec("x", (1,), FLOAT),), (TensorSpec("y", (1,), FLOAT),))
    return Export(functions, signature, File.at(Path("start.npz").absolute()))


def variants_of(export):
    options = TuningOptions(engine="ort", budget=0)
    return Tuner("total", export, None, Path.cwd(), Logs(options.logs), options).variants_for(survey(CPU))


def test_its_functions_are_tuned_stored_and_opened_with_their_state():
    export = running_total((1, 11), (2, 13), (4, 17))
    write_artifact(Path("net"), ModelInfo("total", "none", "0", "0"), [export], variants_of(export), Path("logs"))
    manifest = accelc.tune("net", engine="ort", budget=0).manifest
    assert [replay.status for replay in verify(Path("net")).variants] == ["ok"]

    opener, (variant,) = Opener(Path("net"), manifest, in_this_process), manifest.variants
    for name, results in ((MAIN, [15, 20]), ("scaled", [50, 50])):
        loaded = replace(opener, function=name).open(variant).function
        manifest.exports[0].driver(name).reset(loaded, opener.start(variant))
        assert [loaded.run({"x": np.array([5], FLOAT)})["y"].item() for _ in results] == results


def test_the_check_sees_whether_state_is_carried():
    with pytest.raises(accelc.CheckError, match="should be 12"):
        variants_of(running_total((1, 11), (2, 12)))
