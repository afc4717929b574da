"""Which of ONNX Runtime's builds are installed. All write the same folder, so only pip's records tell them apart."""

from contextlib import suppress
from importlib import metadata

from ..errors import engine_errors

_BUILDS = (
    *("onnxruntime", "onnxruntime-directml", "onnxruntime-windowsml", "onnxruntime-gpu", "onnxruntime-rocm"),
    *("onnxruntime-migraphx", "onnxruntime-openvino", "onnxruntime-webgpu", "onnxruntime-training"),
)


def installed_builds() -> dict[str, str]:
    """Their versions by name. More than one is a clash, which the last to be installed has won."""
    versions = {}
    for name in _BUILDS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def build_versions() -> dict[str, str]:
    """The build that is in use, as in `Device.versions`."""
    import onnxruntime as ort

    builds = installed_builds()
    name = next(iter(builds)) if len(builds) == 1 else ort.package_name
    return {name: builds.get(name, ort.__version__)}


def offered_providers() -> list[str]:
    """By accelc's names, the providers that this Python's packages hold, whether or not they would start."""
    with engine_errors("ONNX Runtime cannot be imported"):
        from .providers import PROVIDERS
    return [name for name, provider in PROVIDERS.items() if provider.is_installed()]
