"""Launches WGSL through wgpu, on Direct3D 12, Metal or Vulkan."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices import Device
from ..errors import EngineError
from ..tensors import Array
from .base import ALIGNMENT, Dispatch, Kernel, Launcher, Submissions, device_at
from .wgpu_adapters import adapters
from .wgpu_native import Connection, ffi, lib, owned, text_view

_COPIES = lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
_STAGED_BYTES = 32 * 2**20
"""The most that is on its way to or from the device at once, since each such byte takes one of the host's."""
_LEAST_BINDING = 16
_RUNNING, _READING, _WRITING = "could not run the kernels", "could not be read from", "could not be written to"
_SHARED_ARRAY = re.compile(rb"var<workgroup>[^;]*?array<\s*(?:vec(\d)<)?[fiu](16|32)>?\s*,\s*(\d+)")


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
        self._gpu = Connection(self.device.name, adapter.handle, adapter.features, adapter.limits)
        self.largest_memory = adapter.limits.maxBufferSize // ALIGNMENT * ALIGNMENT
        self._readable: tuple[Any, int] | None = None
        self._staged_bytes = 0
        self._clock: tuple[Any, Any] | None = None
        if lib.WGPUFeatureName_TimestampQuery in adapter.features:
            marks = self._gpu.create("QuerySet", "has no clock", type=lib.WGPUQueryType_Timestamp, count=2)
            self._clock = marks, self._buffer(ALIGNMENT, lib.WGPUBufferUsage_QueryResolve | _COPIES)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        return [adapter.device for adapter in adapters(provider)]

    def allocate(self, size: int) -> Any:
        if size > self.largest_memory:
            most = self.largest_memory >> 20
            raise EngineError(f"{self.device.name} has no memory for {size >> 20} MiB in one piece, only for {most}.")
        return self._buffer(size, lib.WGPUBufferUsage_Storage | _COPIES)

    def write(self, memory: Any, content: Array) -> None:
        for start in range(0, content.nbytes, _STAGED_BYTES):
            part = ffi.from_buffer(content.reshape(-1).view(np.uint8)[start : start + _STAGED_BYTES])
            lib.wgpuQueueWriteBuffer(self._gpu.queue, memory, start, part, len(part))
            self._gpu.check(_WRITING)
            self._staged_bytes += len(part)
            if self._staged_bytes >= _STAGED_BYTES:
                self._drain()

    def read(self, memory: Any, size: int) -> Array:
        content, gpu = np.empty(size, np.uint8), self._gpu
        (readable, room), self._readable = self._readable or (None, 0), None  # an interruption spoils it
        if room < min(size, _STAGED_BYTES):
            room = min(size, _STAGED_BYTES)
            readable = self._buffer(room, lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst)
        for start in range(0, size, _STAGED_BYTES):
            part, encoder = content[start : start + _STAGED_BYTES], gpu.encoder()
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, memory, start, readable, 0, part.size)
            gpu.submit([gpu.finish(encoder, _READING)])
            gpu.copy_out(readable, part, _READING)
        if not size:
            self._drain()
        self._readable, self._staged_bytes = (readable, room), 0
        return content

    def load(self, kernel: Kernel) -> _Function:
        create, failure = self._gpu.create, f"rejected the kernel {kernel.name}"
        limits = self._limits
        self._require(failure, len(kernel.writable), "tensors", limits.maxStorageBuffersPerShaderStage)
        self._require(failure, kernel.threads, "threads in a group", limits.maxComputeInvocationsPerWorkgroup)
        # wgpu leaves this one to the driver, which need not notice.
        arrays = _SHARED_ARRAY.findall(kernel.code)
        shared = sum(int(lanes or 1) * int(bits) // 8 * int(length) for lanes, bits, length in arrays)
        self._require(failure, shared, "bytes of shared memory", limits.maxComputeWorkgroupStorageSize)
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
        places = {first: (uniforms, ALIGNMENT * row, _LEAST_BINDING) for row, first in enumerate(firsts)}
        return [[self._step(item, places[item.groups.start]) for item in dispatches] for dispatches in submissions]

    def run(self, recording: list[list[_Step]]) -> None:
        self._gpu.submit(map(self._commands, recording))

    def seconds(self, recording: list[list[_Step]]) -> float:
        """By the host's clock, which also counts the way there and back, if the device has none or it jumped."""
        gpu, last = self._gpu, len(recording) - 1
        submissions = [self._commands(steps, number == 0, number == last) for number, steps in enumerate(recording)]
        self._drain()
        start = time.perf_counter()
        gpu.submit(submissions)
        gpu.wait()
        on_host = time.perf_counter() - start
        if self._clock is None or not recording:
            return on_host
        (marks, ticks), encoder = self._clock, gpu.encoder()
        lib.wgpuCommandEncoderResolveQuerySet(encoder, marks, 0, 2, ticks, 0)
        gpu.submit([gpu.finish(encoder, _READING)])
        began, ended = self.read(ticks, 16).view(np.uint64).tolist()
        nanoseconds = (ended - began) * lib.wgpuQueueGetTimestampPeriod(gpu.queue)
        return float(nanoseconds * 1e-9) if nanoseconds > 0 else on_host

    def _require(self, failure: str, count: int, what: str, limit: int) -> None:
        if count > limit:
            raise EngineError(f"{self.device.name} {failure}: it has {count} {what}, and the limit is {limit}.")

    def _buffer(self, size: int, usage: int) -> Any:
        return self._gpu.create("Buffer", f"has no memory for {size >> 20} MiB more", size=size, usage=usage)

    def _step(self, dispatch: Dispatch, uniform: tuple[Any, int, int]) -> _Step:
        function, spans = dispatch.function, dispatch.tensors
        failure, largest = f"cannot run the kernel {function.name}", max((span.size for span in spans), default=0)
        self._require(failure, largest, "bytes in one tensor", self._limits.maxStorageBufferBindingSize)
        # wgpu aborts on an empty binding.
        places = [(span.memory, *((span.offset, span.size) if span.size else (0, _LEAST_BINDING))) for span in spans]
        entries = ffi.new("WGPUBindGroupEntry[]", [(ffi.NULL, n, *place) for n, place in enumerate([*places, uniform])])
        group = self._gpu.create("BindGroup", failure, layout=function.layout, entryCount=len(entries), entries=entries)
        return function.pipeline, group, len(dispatch.groups)

    def _commands(self, steps: Sequence[_Step], starts_clock: bool = False, stops_clock: bool = False) -> Any:
        descriptor = null = ffi.NULL
        if self._clock and (starts_clock or stops_clock):
            never = lib.WGPU_QUERY_SET_INDEX_UNDEFINED
            marks = null, self._clock[0], 0 if starts_clock else never, 1 if stops_clock else never
            writes = ffi.new("WGPUPassTimestampWrites *", marks)
            descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
        encoder = self._gpu.encoder()
        compute = owned("ComputePassEncoder", lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor))
        set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        for pipeline, group, groups in steps:
            set_pipeline(compute, pipeline)
            set_group(compute, 0, group, 0, null)
            dispatch(compute, groups, 1, 1)
        lib.wgpuComputePassEncoderEnd(compute)
        return self._gpu.finish(encoder, _RUNNING)

    def _drain(self) -> None:
        self._gpu.submit([self._gpu.finish(self._gpu.encoder(), _WRITING)])  # writes wait for a submission
        self._gpu.wait()
        self._staged_bytes = 0
