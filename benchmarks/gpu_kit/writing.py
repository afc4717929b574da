"""Writes what needs TVM: the source text of every candidate kernel, and the processor's object code."""

from collections import defaultdict, deque
from dataclasses import replace
from itertools import chain, islice, zip_longest
from math import sqrt

from accelc.engines.tvm.cpu import codegen as cpu_codegen
from accelc.engines.tvm.cpu.rig import CpuRig
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.gpu import TRAITS
from accelc.engines.tvm.gpu.codegen import compile_with
from accelc.engines.tvm.gpu.dialects import cuda_source, generate
from accelc.engines.tvm.gpu.rig import GpuRig
from accelc.engines.tvm.gpu.routines import Binary
from accelc.engines.tvm.gpu.templates import template_for
from accelc.engines.tvm.search import best_schedules
from accelc.runtime.errors import EngineError

from .kit import Menu, code_key, processor_part


def write_kernels(kit, case, graph, provider, breadth, known):
    """Gives the menus. A kernel that takes all of a model's time gets `breadth` candidates, and the others fewer."""
    network, gpu = lower(graph, TRAITS), kit.gpus[provider]
    if provider == next(iter(kit.gpus)):
        kit.save(case.file("network"), network, case.weights)
    leaders, effort = best_schedules(network, GpuRig(gpu), known), sum(each.op.effort for each in network.launches)
    by_key, menus, code = defaultdict(list), {}, {}
    for launch in network.launches:
        by_key[launch.op.key].append(launch)
    for key, launches in by_key.items():
        op, share = launches[0].op, sum(launch.op.effort for launch in launches) / effort
        # wgpu does not tell how many units a card has, so what suits the true number is worth trying too.
        templates = [template_for(op, each) for each in (gpu, replace(gpu, units=kit.gpus["cuda"].units))]
        plain, default = templates[0].plain(), templates[0].default()
        for schedule in (plain, default):
            code |= _code(launches, schedule, gpu, code)
        tried = [record.schedule for record in known if record.kernel == key]
        candidates = []
        for schedule in _candidates(templates, leaders[op], tried, round(breadth * sqrt(share))):
            try:
                code |= _code(launches, schedule, gpu, code)
            except EngineError:  # it does not fit the card
                continue
            candidates.append(schedule)
        menus[key] = Menu(plain, default, candidates, share)
    kit.save(case.file(provider), code)
    return menus


def _candidates(templates, leader, tried, count):
    """The leader and the default, and then new ones, in widening circles."""
    chosen = [leader] + [default for default in [templates[0].default()] if default != leader]

    def nearby():
        seen, centres = list(chosen), deque([leader])
        while centres:
            centre = centres.popleft()
            for schedule in chain(*zip_longest(*(template.alternatives(centre) for template in templates))):
                if schedule is not None and schedule not in seen:
                    seen.append(schedule)
                    centres.append(schedule)
                    yield schedule

    return [*chosen, *islice((schedule for schedule in nearby() if schedule not in tried), count)]


def _code(launches, schedule, gpu, written):
    needed = {code_key(launch, schedule): launch for launch in launches}
    return {key: compile_with(_source, launch, schedule, gpu) for key, launch in needed.items() if key not in written}


def _source(phase, name, gpu):
    return Binary(cuda_source(phase, name, gpu).encode() if gpu.dialect == "cuda" else generate(phase, name, gpu).code)


def write_build(kit, case, graph, processor):
    """With default schedules. Its machine code travels, and what is needed to lay its memory out."""
    network = lower(graph, processor.traits)
    schedules = best_schedules(network, CpuRig(processor), [])
    results = [result.result() for result in cpu_codegen.compile_kernels(list(schedules.items()), processor)]
    compiled = {op: replace(result, objects={}) for op, result in zip(schedules, results, strict=True)}
    build = network, schedules, compiled, processor, cpu_codegen.joined(results, processor)
    kit.save(case.file(processor_part(processor)), build, case.weights)
