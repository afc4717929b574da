"""Launches WGSL through wgpu, on Direct3D 12, Metal or Vulkan."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices import Device
from ..errors import EngineError
from ..tensors import Array
from .base import ALIGNMENT, Dispatch, Kernel, Launcher, Submissions, device_at
from .wgpu_native import Connection, adapters, ffi, lib, owned, text_view

_COPIES = lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
_STAGED_BYTES = 32 * 2**20
"""The most that is on its way to or from the device at once, since each such byte takes one of the host's."""
_UNIFORM_BYTES = 16


@dataclass(frozen=True)
class _Function:
    name: str
    pipeline: Any
    layout: Any


_Step = tuple[Any, Any, int]
"""A pipeline, a bind group, which keeps its buffers alive, and the number of groups."""


class WgpuLauncher(Launcher):
    def __init__(self, provider: str, index: int) -> None:
        offered = adapters(provider)
        self.device = device_at(index, [adapter.device for adapter in offered], provider)
        adapter = next(adapter for adapter in offered if adapter.device is self.device)
        self._limits = adapter.limits
        self._gpu = Connection(adapter)
        self.largest_memory = adapter.limits.maxBufferSize // ALIGNMENT * ALIGNMENT
        self._readable: Any = None
        self._readable_bytes = self._staged_bytes = 0
        self._clock: tuple[Any, Any] | None = None
        if lib.WGPUFeatureName_TimestampQuery in adapter.features:
            marks = self._gpu.create("QuerySet", type=lib.WGPUQueryType_Timestamp, count=2)
            self._clock = marks, self._buffer(ALIGNMENT, lib.WGPUBufferUsage_QueryResolve | _COPIES)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        return [adapter.device for adapter in adapters(provider)]

    def allocate(self, size: int) -> Any:
        if size > self.largest_memory:
            raise EngineError(f"{self.device.name} has no memory of {size >> 20} MiB in one piece.")
        return self._buffer(size, lib.WGPUBufferUsage_Storage | _COPIES)

    def write(self, memory: Any, content: Array) -> None:
        for start in range(0, content.nbytes, _STAGED_BYTES):
            part = ffi.from_buffer(content.reshape(-1).view(np.uint8)[start : start + _STAGED_BYTES])
            lib.wgpuQueueWriteBuffer(self._gpu.queue, memory, start, part, len(part))
            self._gpu.check("could not be written to")
            self._staged_bytes += len(part)
            if self._staged_bytes >= _STAGED_BYTES:
                self._drain()

    def read(self, memory: Any, size: int) -> Array:
        content = np.empty(size, np.uint8)
        if (needed := min(size, _STAGED_BYTES)) > self._readable_bytes:
            self._readable = self._buffer(needed, lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst)
            self._readable_bytes = needed
        if not size:
            self._drain()
        for start in range(0, size, _STAGED_BYTES):
            part, encoder = content[start : start + _STAGED_BYTES], self._gpu.encoder()
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, memory, start, self._readable, 0, part.size)
            self._gpu.submit(encoder, "could not be read from")
            self._gpu.copy_out(self._readable, part)
        self._staged_bytes = 0
        return content

    def load(self, kernel: Kernel) -> _Function:
        create, failure = self._gpu.create, f"rejected the kernel {kernel.name}"
        kinds = [
            lib.WGPUBufferBindingType_Storage if writable else lib.WGPUBufferBindingType_ReadOnlyStorage
            for writable in kernel.writable
        ]
        entries = [
            {"binding": number, "visibility": lib.WGPUShaderStage_Compute, "buffer": {"type": kind}}
            for number, kind in enumerate([*kinds, lib.WGPUBufferBindingType_Uniform])
        ]
        table = ffi.new("WGPUBindGroupLayoutEntry[]", entries)
        layout = create("BindGroupLayout", failure, entryCount=len(table), entries=table)
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        whole = create("PipelineLayout", failure, bindGroupLayoutCount=1, bindGroupLayouts=layouts)
        code, name = text_view(kernel.code), text_view(kernel.name.encode())
        source = ffi.new("WGPUShaderSourceWGSL *", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": code})
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source.chain)})
        # With its checks, wgpu would clamp each index and count the turns of each loop.
        unchecked = lib.WGPUShaderRuntimeChecks_None
        module = owned("ShaderModule", lib.wgpuDeviceCreateShaderModuleTrusted(self._gpu.device, descriptor, unchecked))
        self._gpu.check(failure)
        pipeline = create("ComputePipeline", failure, layout=whole, compute={"module": module, "entryPoint": name})
        return _Function(kernel.name, pipeline, layout)

    def record(self, submissions: Submissions) -> list[list[_Step]]:
        """Only bind groups can be made ahead: WebGPU's lists of commands run once."""
        firsts = sorted({0, *(dispatch.groups.start for dispatches in submissions for dispatch in dispatches)})
        table = np.zeros((len(firsts), ALIGNMENT // 4), np.int32)
        table[:, 0] = firsts
        uniforms = self._buffer(table.nbytes, lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst)
        self.write(uniforms, table)
        places = {first: (uniforms, ALIGNMENT * row, _UNIFORM_BYTES) for row, first in enumerate(firsts)}
        return [[self._step(item, places[item.groups.start]) for item in dispatches] for dispatches in submissions]

    def run(self, recording: list[list[_Step]]) -> None:
        for steps in recording:
            self._gpu.submit(self._encoded(steps), "could not run the kernels")

    def seconds(self, recording: list[list[_Step]]) -> float:
        submissions = recording or [[]]
        if self._clock is None:  # the host's clock also counts the way to the device and back
            encoders = list(map(self._encoded, submissions))
            self._drain()
            start = time.perf_counter()
            self._gpu.submit_all(encoders, "could not run the kernels")
            self._gpu.wait()
            return time.perf_counter() - start
        marks, ticks = self._clock
        encoders, never = [], lib.WGPU_QUERY_SET_INDEX_UNDEFINED
        for number, steps in enumerate(submissions):
            begin, end = never if number else 0, never if number + 1 < len(submissions) else 1
            writes = ffi.new("WGPUPassTimestampWrites *", [ffi.NULL, marks, begin, end])
            timed = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
            encoders.append(self._encoded(steps, ffi.NULL if begin == end else timed))
        lib.wgpuCommandEncoderResolveQuerySet(encoders[-1], marks, 0, 2, ticks, 0)
        self._gpu.submit_all(encoders, "could not run the kernels")
        began, ended = self.read(ticks, 16).view(np.uint64).tolist()
        return float((ended - began) * lib.wgpuQueueGetTimestampPeriod(self._gpu.queue) * 1e-9)

    def _buffer(self, size: int, usage: int) -> Any:
        return self._gpu.create("Buffer", f"has no memory for {size >> 20} MiB more", size=size, usage=usage)

    def _step(self, dispatch: Dispatch, uniform: tuple[Any, int, int]) -> _Step:
        function = dispatch.function
        places = [*((span.memory, span.offset, span.size) for span in dispatch.tensors), uniform]
        entries = ffi.new("WGPUBindGroupEntry[]", [(ffi.NULL, number, *place) for number, place in enumerate(places)])
        failure = f"cannot give the kernel {function.name} its tensors"
        group = self._gpu.create("BindGroup", failure, layout=function.layout, entryCount=len(places), entries=entries)
        return function.pipeline, group, len(dispatch.groups)

    def _encoded(self, steps: Sequence[_Step], descriptor: Any = ffi.NULL) -> Any:
        encoder, null = self._gpu.encoder(), ffi.NULL
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        for pipeline, group, groups in steps:
            set_pipeline(compute, pipeline)
            set_group(compute, 0, group, 0, null)
            dispatch(compute, groups, 1, 1)
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)
        return encoder

    def _drain(self) -> None:
        self._gpu.submit(self._gpu.encoder(), "could not be written to")  # writes wait for a submission
        self._gpu.wait()
        self._staged_bytes = 0
