"""Strict fakes of the vendors' builds of ONNX Runtime: they compute on the CPU, and refuse what the real ones refuse.

`make_python` makes a Python that has one. Each thing that it is asked to do adds a line to its `events.jsonl`.
"""

import ctypes
import enum
import json
import os
import sys
import threading
import time
import types
import venv
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy
import onnxruntime as ort

CPU, ROCM, MIGRAPHX = "CPUExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider"
CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
DML, AMDGPU = "DmlExecutionProvider", "AMDGPUExecutionProvider"
RTX, OPENVINO, QNN = "NvTensorRtRtxExecutionProvider", "OpenVINOExecutionProvider", "QNNExecutionProvider"
QUALCOMM = int.from_bytes(b"QCOM", "little")
GPUS = ((b"Fake Graphics", 2 << 30), (b"Fake Card", 16 << 30))
LUIDS = (71001, 71002)
ADAPTERS = {
    0: ("Fake Arc", 0x8086, 71003),
    1: ("Fake Card", 0x1002, LUIDS[1]),
    2: ("Fake RTX", 0x10DE, 71004),
    3: ("Fake Graphics", 0x1002, LUIDS[0]),
    4: ("Fake Adreno", QUALCOMM, 71005),
    5: ("Fake Other RTX", 0x10DE, 71006),
}
"""As Windows numbers them, which is not as HIP or CUDA does."""
CUDA_LUIDS = (71006, 71004)

FLAG = {"0", "1", "True", "False", "true", "false"}.__contains__
WORD = {"True", "False"}.__contains__
INDEX = {str(index) for index in range(len(GPUS))}.__contains__
FOLDER = os.path.isdir
SLOW_SECONDS = 6


def _flags(check, names):
    return dict.fromkeys(names.split(), check) | {"device_id": INDEX}


@dataclass(frozen=True)
class Build:
    packages: dict
    options: dict
    """For each provider, the options that it knows, each with a check of its value."""
    memory: tuple
    """The name and vendor by which Python reaches its device memory."""
    is_plugin: bool = False

    @property
    def version(self):
        return next(iter(self.packages.values()))


BUILDS = {
    "rocm": Build(
        {"onnxruntime-rocm": "1.22.2"},
        {
            ROCM: _flags(FLAG, "tunable_op_enable tunable_op_tuning_enable")
            | _flags(FLAG, "miopen_conv_exhaustive_search enable_hip_graph")
        },
        ("cuda",),
    ),
    "migraphx-old": Build(
        {"onnxruntime-rocm": "1.19.0"},
        {MIGRAPHX: _flags(WORD, "migraphx_fp16_enable migraphx_exhaustive_tune migraphx_save_compiled_model")},
        ("cuda",),
    ),
    "migraphx-rocm-7.0": Build(
        {"onnxruntime-rocm": "1.22.1"},
        {
            MIGRAPHX: _flags(FLAG, "migraphx_fp16_enable migraphx_exhaustive_tune")
            | {"migraphx_model_cache_dir": FOLDER}
        },
        ("cuda",),
    ),
    "migraphx-rocm-7.2": Build(
        {"onnxruntime-migraphx": "1.23.2"},
        {
            MIGRAPHX: _flags(FLAG, "migraphx_fp16_enable migraphx_exhaustive_tune migraphx_hip_graph_enable")
            | {"migraphx_model_cache_dir": FOLDER}
        },
        ("gpu", 0x1002),
    ),
    "migraphx": Build(
        {"onnxruntime-migraphx": "1.27.1"},
        {
            MIGRAPHX: _flags(FLAG, "migraphx_fp16_enable migraphx_exhaustive_tune")
            | {"migraphx_model_cache_dir": FOLDER}
        },
        ("gpu", 0x1002),
    ),
    "migraphx-plugin": Build(
        {"onnxruntime": "1.29.0", "onnxruntime-ep-migraphx": "1.0.0"},
        {MIGRAPHX: _flags(FLAG, "fp16_enable exhaustive_tune hip_graph_enable") | {"cache_dir": FOLDER}},
        ("gpu", 0x1002),
        is_plugin=True,
    ),
    "windows-ml": Build(
        {"onnxruntime-windowsml": "1.28.3", "windowsml": "2.5.96"},
        {
            DML: {"device_id": set("012345").__contains__, "disable_metacommands": WORD},
            AMDGPU: _flags(FLAG, "exhaustive_tune hip_graph_enable")
            | {
                "cache_dir": FOLDER,
                "profile": {"auto", "eager", "optimize", "migraphx", "directx", "hip"}.__contains__,
            },
            RTX: _flags(FLAG, "enable_cuda_graph"),
            OPENVINO: {"load_config": lambda text: all(isinstance(own, dict) for own in json.loads(text).values())},
            QNN: {"backend_type": {"cpu", "gpu", "htp"}.__contains__},
        },
        (),
    ),
    "cuda": Build(
        {"onnxruntime-gpu": "1.32.0"},
        {
            CUDA: _flags(FLAG, "use_tf32 prefer_nhwc fuse_conv_bias enable_cuda_graph")
            | {"cudnn_conv_algo_search": {"EXHAUSTIVE", "HEURISTIC", "DEFAULT"}.__contains__},
            TENSORRT: _flags(WORD, "trt_fp16_enable trt_int8_enable trt_cuda_graph_enable")
            | _flags(WORD, "trt_engine_cache_enable trt_timing_cache_enable")
            | {"trt_engine_cache_path": FOLDER, "trt_timing_cache_path": FOLDER}
            | {"trt_builder_optimization_level": set("012345").__contains__},
        },
        ("cuda",),
    ),
}
_CAPTURING = ("enable_hip_graph", "enable_cuda_graph", "trt_cuda_graph_enable")
_CACHES = ("migraphx_model_cache_dir", "cache_dir", "trt_engine_cache_path")


def site_files(name, links):
    """What a `site-packages` needs to hold the build. It borrows NumPy and the CPU build through the folder `links`."""
    site = Path(numpy.__file__).parents[1]
    links.mkdir(parents=True, exist_ok=True)
    for path in (site / "numpy", site / "numpy.libs", site / "onnxruntime", Path(__file__)):
        if path.exists() and not (links / path.name).exists():
            (links / path.name).symlink_to(path)
    return {"fake.pth": f"{links}\nimport fake_vendors; fake_vendors.install({name!r})\n"}


def metadata_of(package, version):
    folder = f"{package.replace('-', '_')}-{version}.dist-info"
    return {f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"}


def make_python(folder, name, **other_packages):
    venv.create(folder, symlinks=True)
    files = site_files(name, folder / "links")
    for package, version in (BUILDS[name].packages | other_packages).items():
        files |= metadata_of(package, version)
    site = next(folder.glob("lib/*/site-packages"))
    for path, text in files.items():
        (site / path).parent.mkdir(exist_ok=True)
        (site / path).write_text(text)
    return folder / "bin/python"


def take_events(python, kind):
    """Those of one kind since the last call."""
    path = python.parents[1] / "events.jsonl"
    events = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    path.write_text("".join(json.dumps(event) + "\n" for event in events if event[0] != kind))
    return [detail for name, detail in events if name == kind]


def _note(kind, detail=None):
    with Path(sys.prefix, "events.jsonl").open("a") as events:
        events.write(json.dumps([kind, detail]) + "\n")


def _is_on(options, key):
    return options.get(key) in ("1", "True", "true")


def install(name):
    """The variable FAKE_FAULT may ask for `no-libraries`, `wrong`, `other-rocblas`, `slow`, `bad-cache` or `paused`."""
    if ort.InferenceSession is Session:  # a virtual environment reads its .pth files twice
        return
    Session.build = build = BUILDS[name]
    ort.__version__ = build.version
    ort.InferenceSession, ort.SessionOptions = Session, SessionOptions
    ort.get_available_providers = lambda: [*([] if build.is_plugin else build.options), CPU]
    ort.preload_dlls = lambda: None
    real_value, real_device, real_library = ort.OrtValue.ortvalue_from_numpy, ort.OrtDevice.make, ctypes.CDLL

    def require_memory(kind, index, *vendor):
        if DML in build.options:  # a plugin's memory exists once it is registered, under an index of its own choice
            offered = filter(None, (device.memory_info(None) for device in ort.get_ep_devices()))
            exists = any((kind, index, *vendor) == ("gpu", own.device_id, own.device_vendor_id) for own in offered)
        else:
            exists = (kind, *vendor) == build.memory and INDEX(str(index))
        if not exists:
            raise RuntimeError("Can't allocate memory on the device using this package of OnnxRuntime.")

    def value_from(array, *device):
        if device:
            require_memory(*device)
        value = real_value(array.copy() if device else array)
        value.is_on_device = bool(device)
        return value

    def device_from(*device):
        if device[0] != "cpu":
            require_memory(*device)
            _note("outputs on", device[1])
        return real_device("cpu", 0)

    ort.OrtValue.ortvalue_from_numpy, ort.OrtDevice.make = value_from, device_from
    driver = "libcuda" if CUDA in build.options else "libamdhip64"
    ctypes.CDLL = lambda path, *more: Driver() if driver in str(path) else real_library(path, *more)
    if build.is_plugin:
        _install_plugin()
    if DML in build.options:
        _install_windows_ml()


def _module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))


def _ep_device(name, kind="GPU", vendor=0x1002, facts=(), options=(), memory=None):
    hardware = types.SimpleNamespace(type=types.SimpleNamespace(name=kind), vendor="", vendor_id=vendor)
    hardware.metadata = dict(facts)
    own = None if memory is None else types.SimpleNamespace(device_id=memory, device_vendor_id=vendor)
    device = types.SimpleNamespace(ep_name=name, device=hardware, ep_options=dict(options), memory_info=lambda _: own)
    # OpenVINO numbers its GPUs where there are several, of any maker.
    device.ep_metadata = {"ov_device": "GPU.1" if kind == "GPU" else kind} if name == OPENVINO else {}
    return device


def _install_plugin():
    """Its devices have no options, and only their memory has HIP's index."""
    _module("onnxruntime_ep_migraphx", get_ep_names=lambda: [MIGRAPHX], get_library_paths=lambda: ["libmigraphx-ep.so"])
    devices = []

    def register(label, path):
        if devices or (label, path) != (MIGRAPHX, "libmigraphx-ep.so"):
            raise RuntimeError(f"Cannot register {label}")
        ctypes.CDLL("libonnxruntime.so.1")  # as the real one is linked
        for folder in Path(sys.prefix).glob("lib/*/site-packages/migraphx_libs"):
            ctypes.CDLL(next(folder.glob("libmigraphx_c.so*")).name)
        devices.extend(_ep_device(label, memory=index) for index in range(len(GPUS)))

    ort.register_execution_provider_library, ort.get_ep_devices = register, lambda: devices


def _install_windows_ml():
    """What has been downloaded stays so for later processes, each of which must still make it ready."""
    states = enum.IntEnum("EpReadyState", "Ready NotReady NotPresent", start=0)
    ready = set()

    def adapters(name, vendor=None):
        counted = iter(range(len(ADAPTERS)))
        for number, (title, own, luid) in ADAPTERS.items():
            facts = {"Description": title, "DxgiAdapterNumber": str(number), "LUID": str(luid)}
            facts["DxgiHighPerformanceIndex"] = str((1, 2, 0, 3, 4, 5).index(number))
            if vendor in (None, own):
                count = next(counted)
                options = {"device_id": str(count)} if name in (DML, RTX) else {}
                yield _ep_device(name, "GPU", own, facts, options, {AMDGPU: number, RTX: count}.get(name))
        if name == DML:  # one that only DXCore lists has no number, and is given the first adapter's
            yield _ep_device(name, "GPU", 0x1002, {"Description": "Fake Remote", "LUID": "71007"}, {"device_id": "0"})

    class Catalogue:
        def find_all_providers(self):
            return list(map(Entry, (AMDGPU, RTX, OPENVINO, QNN, "VitisAIExecutionProvider")))

        def __del__(self, end=os._exit):
            end(5)  # its entries would dangle, and some drivers crash here

    class Entry:
        version = "1.8.55.0"

        def __init__(self, name):
            self.name, self._mark = name, Path(sys.prefix, f"{name}.msix")

        @property
        def ready_state(self):
            return states(0 if self.name in ready else 1 if self._mark.exists() else 2)

        @property
        def library_path(self):
            return f"{self.name}.dll" * (self.name in ready)

        def ensure_ready(self):
            if not self._mark.exists():
                if os.environ.get("FAKE_FAULT") == "paused":
                    raise OSError("Windows Update is paused")
                _note("download", self.name)
                self._mark.touch()
            ready.add(self.name)

    def register(label, path):
        if path != f"{label}.dll" or any(device.ep_name == label for device in devices):
            raise RuntimeError(f"Cannot register {label}")
        vendor = {AMDGPU: 0x1002, RTX: 0x10DE, OPENVINO: 0x8086, QNN: QUALCOMM}[label]
        if label in (OPENVINO, QNN):
            devices.extend(_ep_device(label, kind, vendor) for kind in ("CPU", "NPU"))
        devices.extend(adapters(label, vendor))

    def give_count(count):
        count._obj.value = len(CUDA_LUIDS)

    def give_handle(device, index):
        device._obj.value = 100 + index

    def give_luid(luid, nodes, device):
        luid._obj.value, nodes._obj.value = CUDA_LUIDS[device - 100], 1

    cuda = types.SimpleNamespace(
        cuInit=lambda flags: 0, cuDeviceGetCount=give_count, cuDeviceGet=give_handle, cuDeviceGetLuid=give_luid
    )
    other_library = ctypes.CDLL
    ctypes.CDLL = lambda path, *more: cuda if "libcuda" in str(path) else other_library(path, *more)

    devices = list(adapters(DML))
    _module("windowsml", EpCatalog=Catalogue)
    ort.register_execution_provider_library, ort.get_ep_devices = register, lambda: devices
    ort.get_available_providers = lambda: [DML, CPU]


class Driver:
    """CUDA's or HIP's library."""

    def __getattr__(self, name):
        def call(answer, *arguments):
            if name.endswith("Name"):
                answer.value = GPUS[arguments[-1]][0]
            elif "TotalMem" in name:
                answer._obj.value = GPUS[arguments[-1]][1]
            elif name == "hipGetDevicePropertiesR0600":
                answer[272 // 8] = LUIDS[arguments[-1]]
            elif name == "hipDeviceGetAttribute":
                answer._obj.value = {16: arguments[-1] == 0, 63: 8, 74: 64 << 10}[arguments[0]]
            elif not name.endswith("Init"):
                answer._obj.value = {"cuDriverGetVersion": 12080, "hipRuntimeGetVersion": 70051831}.get(name, len(GPUS))
            return 0

        return call


class SessionOptions(ort.SessionOptions):
    chosen = ()

    def add_provider_for_devices(self, devices, options):
        self.chosen = [(device.ep_name, device.ep_options | options) for device in devices]
        self.devices = devices


class Binding(ort.IOBinding):
    def __init__(self, session):
        super().__init__(session)
        self.inputs = {}

    def bind_ortvalue_input(self, name, value):
        _note("bound", name)
        self.inputs[name] = value
        super().bind_ortvalue_input(name, value)


class Session(ort.InferenceSession):
    build, is_idle = None, False

    def __init__(self, model, options, providers, enable_fallback=1):
        is_verbose, options.log_severity_level = options.log_severity_level == 0, 3
        super().__init__(model, options, [CPU])
        self.provider, self.options, self.tuned, self.recording = CPU, {}, None, None
        asked = options.chosen or (not self.build.is_plugin and providers)
        if not asked or asked[0][0] == CPU or (providers and options.chosen):
            return
        if os.environ.get("FAKE_FAULT") == "no-libraries":
            os.write(2, b"[E:onnxruntime:Default, bridge.cc:1 Get] libfake.so.9: cannot open shared object file\n")
            return
        for name, given in asked:
            known = self.build.options[name]
            if refused := [key for key, value in given.items() if key not in known or not known[key](value)]:
                if not enable_fallback and self.build.version >= "1.23":
                    raise RuntimeError(f"Invalid option: {refused[0]}")
                print(f"EP Error Invalid option: {refused[0]}")
                return
        self.provider, self.options = asked[0]
        if self.provider in (OPENVINO, QNN):
            self._choose(*options.devices)
        if is_verbose:
            step = "[V:onnxruntime:, session_state.cc:1 VerifyEachNodeIsAssignedToAnEp]"
            os.write(2, f"{step} Node placements\n{step}  All nodes placed on [{self.provider}].\n".encode())
        elif isinstance(model, str):
            _note("session", dict(asked) | {"NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE")})
            self._compile(Path(model).name)

    def _choose(self, device):
        """Notes what Intel's and Qualcomm's providers make of their options and their device, without a word."""
        if self.provider == OPENVINO:
            config = json.loads(self.options.get("load_config", "{}")).get(device.ep_metadata["ov_device"], {})
            self.options |= {"EXECUTION_MODE_HINT": "PERFORMANCE", "CACHE_DIR": ""} | config
        else:
            self.options.setdefault("backend_type", {"GPU": "gpu", "NPU": "htp"}[device.device.type.name])
            if any(not isinstance(size, int) for item in self.get_inputs() for size in item.shape):
                self.is_idle = True  # it takes only fixed shapes

    def _compile(self, name):
        if self.provider in (MIGRAPHX, TENSORRT, AMDGPU):
            folder = next((self.options[key] for key in _CACHES if key in self.options), None)
            if folder and Path(folder, f"{name}.compiled").exists():
                if os.environ.get("FAKE_FAULT") == "bad-cache":
                    raise RuntimeError("The program cannot be read.")
            else:
                _note("work", "compile")
                time.sleep(SLOW_SECONDS * (os.environ.get("FAKE_FAULT") == "slow"))
                if folder:
                    Path(folder, f"{name}.compiled").write_bytes(b"program")

    def get_providers(self):
        return list(dict.fromkeys([self.provider, CPU]))

    @property
    def get_provider_graph_assignment_info(self):
        if self.build.version < "1.24":
            raise AttributeError("get_provider_graph_assignment_info")
        parts = super().get_provider_graph_assignment_info()
        name = CPU if self.is_idle else self.provider
        return lambda: [types.SimpleNamespace(ep_name=name, get_nodes=part.get_nodes) for part in parts]

    def io_binding(self):
        return Binding(self)

    def run(self, names, feeds):
        if any(_is_on(self.options, key) for key in _CAPTURING):
            raise RuntimeError("A captured graph needs IO binding.")
        self._tune()
        return [output + (os.environ.get("FAKE_FAULT") == "wrong") for output in super().run(names, feeds)]

    def run_with_iobinding(self, binding):
        if any(_is_on(self.options, key) for key in _CAPTURING):
            now = (threading.get_ident(), [value.data_ptr() for value in binding.inputs.values()])
            self.recording = self.recording or now
            if self.recording != now or not all(value.is_on_device for value in binding.inputs.values()):
                raise RuntimeError("A captured graph needs one thread, and the same buffers on the device.")
        self._tune()
        super().run_with_iobinding(binding)

    def _tune(self):
        if _is_on(self.options, "tunable_op_enable") and _is_on(self.options, "tunable_op_tuning_enable"):
            self.options["tunable_op_tuning_enable"] = "0"
            self.tuned = self.tuned or _note("work", "tune") or {"Gemm": {"NN_1_40_128": 7}}

    def _validators(self):
        return {"ORT_VERSION": self.build.version, "ROCBLAS_VERSION": os.environ.get("FAKE_FAULT", "5")}

    def get_tuning_results(self):
        return [{"ep": self.provider, "validators": self._validators(), "results": self.tuned or {}}]

    def set_tuning_results(self, results, *, error_on_invalid=False):
        if results[0]["validators"] == self._validators():
            self.tuned = results[0]["results"]
            _note("restored", self.tuned)
        elif error_on_invalid:
            raise RuntimeError("ROCBLAS_VERSION mismatch")
