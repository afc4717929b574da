"""Runs exported samples on an engine's default candidate, built as the tuner builds it."""

import re
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np

from accelc.engines.guarding import guard
from accelc.engines.registry import engines, rewrite
from accelc.graph.divergence import with_outputs
from accelc.graph.store import save_graph
from accelc.runtime.errors import AccelcError, engine_errors
from accelc.runtime.functions import Guarded
from accelc.runtime.runner import Plan, runner_class
from accelc.support.files import copy_files

from .records import Case, Outcome, worst


def run(engine, exported):
    return worst([*(_judge(engine, case) for case in exported.cases), *exported.errors])


def _judge(engine, case):
    """After an error each sample is tried alone, so that a refusal of one hides nothing about the others."""
    with tempfile.TemporaryDirectory(prefix="accelc-") as temporary:
        folder = Path(temporary)
        try:
            outputs, from_finite = _outputs(engine, case, folder)
        except AccelcError as error:
            parts = [list(names) for _, names in groupby(case.expected, lambda name: name.partition("_")[0])]
            if len(parts) > 1:
                return worst(_judge(engine, _part(case, names, folder)) for names in parts)
            is_named = re.search(rf"\b({'|'.join(case.graph.operators)}|aten)(\b|_)", error.message)
            return Outcome("refused" if is_named else "failed", f"{case.expected[parts[0][0]].sample}: {error.message}")
    outcomes = [expected.judge(outputs[name]) for name, expected in case.expected.items()]
    outcomes += [expected.judge_where_finite(from_finite[name]) for name, expected in case.expected.items()]
    problems = [outcome.detail for outcome in dict.fromkeys(outcomes) if outcome.detail]
    return replace(worst(outcomes), detail=" | ".join(problems[-2:]))


def _part(case, names, folder):
    model = with_outputs(case.graph, names, folder).load()
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses()]
    feeds = {value.name: case.feeds[value.name] for value in model.graph.inputs}
    return Case(save_graph(model, folder), feeds, {name: case.expected[name] for name in names})


@cache
def _route(engine):
    route = next(route for route in engines()[engine].routes if route.target == "cpu")
    return replace(route, device=runner_class(*route.key).devices(route.provider)[0])


def _outputs(engine, case, folder):
    space = engines()[engine].space(_route(engine), case.graph.operators)
    candidate = space.default
    graph = rewrite(case.graph, candidate.rewrites, folder)
    needs = graph.files | guard(graph, candidate, folder)
    copy_files({name: file for name, file in needs.items() if not (folder / name).exists()}, folder)
    with engine_errors(f"{engine} failed"):
        built = space.compiler.build(folder / graph.name, candidate, (), folder).files if space.compiler else {}
        files = {role: path.relative_to(folder).as_posix() for role, path in built.items()}
        plan = Plan(engine, candidate.provider, graph.name, 0, candidate.settings, files, tuple(needs))
        with closing(Guarded(folder, plan)) as function:
            # NaN or infinity among the inputs sends a whole call to another graph, so there is also one without.
            finite = {name: np.where(np.isfinite(x), x, np.ones_like(x)) for name, x in case.feeds.items()}
            return function.run(case.feeds), function.run(finite)
