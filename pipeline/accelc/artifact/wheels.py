"""Lays an artifact out as a Python package, with the metadata that makes it a wheel."""

import base64
import csv
import hashlib
import io
import keyword
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from accelc.artifact.contents import Content, read
from accelc.artifact.write import TEMPLATES
from accelc.runtime.errors import InputError
from accelc.runtime.manifest import MANIFEST, Manifest
from accelc.targets.registry import parse_target
from accelc.tuning.variants import requirements_of

_TAG = "py3-none-any"  # native code is checked when it is loaded, and has a graph to fall back on
_TAKEN = {*sys.stdlib_module_names, "accelc", "numpy", "onnx", "onnxruntime", "pip", "tinygrad", "tvm_ffi", "wgpu"}
_DIRECTML = "onnxruntime-directml"


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    extras: tuple[str, ...]
    """The targets, where their engines cannot be installed together, so that the user must pick one."""
    members: dict[str, Content]

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{_TAG}.whl"


def package_name(given: str | None, model: str) -> str:
    return _package_name(given) if given else _default_name(model)


def wheel_of(manifest: Manifest, artifact: Mapping[str, Content], name: str, version: str | None) -> Wheel:
    # pip installs a version only once, so each artifact gets its own.
    version = _version(version or f"1.0+m{hashlib.sha256(read(artifact[MANIFEST])).hexdigest()[:8]}")
    requirements, extras = _dependencies(_packages_by_target(manifest, artifact))
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        f"Summary: A model compiled by accelc. Use it with {name}.load()",
        "Requires-Python: >=3.11",
        *(f"Provides-Extra: {extra}" for extra in extras),
        *(f"Requires-Dist: {requirement}" for requirement in requirements),
    ]
    info = f"{name}-{version}.dist-info"
    members: dict[str, Content] = {
        f"{name}/__init__.py": (TEMPLATES / "package.py.txt").read_text(encoding="utf-8").encode(),
        f"{name}/__main__.py": (TEMPLATES / "main.py.txt").read_text(encoding="utf-8").encode(),
        **{f"{name}/{path}": content for path, content in artifact.items()},
        f"{info}/METADATA": _lines(*metadata),
        f"{info}/WHEEL": _lines("Wheel-Version: 1.0", "Generator: accelc", "Root-Is-Purelib: true", f"Tag: {_TAG}"),
    }
    members[f"{info}/RECORD"] = _record(members, f"{info}/RECORD")
    return Wheel(name, version, extras, members)


def _default_name(model: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", model.lower()).strip("_")
    return name if _is_free(name) else f"model_{name}".strip("_")


def _package_name(text: str) -> str:
    if not _is_free(name := re.sub(r"[-_.]+", "_", text.lower())):
        hint = "Start with a letter, use letters, digits and underscores, and avoid the names of other modules."
        raise InputError(f"A wheel or a library cannot be named {text!r}.", hint)
    return name


def _is_free(name: str) -> bool:
    return bool(re.fullmatch(r"[a-z](_?[a-z0-9])*", name)) and not keyword.iskeyword(name) and name not in _TAKEN


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion as error:
        raise InputError(f"--version cannot be {text!r}.", "Give a version such as 1.2.0.") from error


def _packages_by_target(manifest: Manifest, artifact: Mapping[str, Content]) -> dict[str, dict[str, str]]:
    """What each variant was tuned with, and what it falls back on elsewhere. The newest variant's versions stand."""
    found: dict[str, dict[str, str]] = {}
    for variant in manifest.variants:
        routes = {route.key: route.packages for route in parse_target(variant.target)[0].routes}
        own = list(_requirements(artifact.get(requirements_of(variant), b""), requirements_of(variant)))
        packages = found.setdefault(variant.target, {})
        packages |= {item.name: str(item.specifier) for item in own}
        for package in map(Requirement, routes.get((variant.untuned[0].engine, variant.untuned[0].provider), ())):
            if not (_is_build(package.name) and any(map(_is_build, packages))):
                packages.setdefault(package.name, str(package.specifier))
    return found


def _requirements(content: Content, name: str) -> Iterator[Requirement]:
    for line in read(content).decode("utf-8-sig").splitlines():
        try:
            yield Requirement(line)
        except InvalidRequirement as error:
            raise InputError(f"{name} has a line that is no requirement: {line!r}.") from error


def _dependencies(by_target: dict[str, dict[str, str]]) -> tuple[list[str], tuple[str, ...]]:
    """Builds of ONNX Runtime overwrite each other, so no installation may get two."""
    merged = {package: versions for packages in by_target.values() for package, versions in packages.items()}
    builds = set(filter(_is_build, merged))
    if len(builds - {_DIRECTML}) > 1:
        lines = [
            f'{package}{versions}; extra == "{target}"'
            for target, packages in by_target.items()
            for package, versions in packages.items()
        ]
        return ["numpy>=2", *lines], tuple(by_target)

    def marker(package: str) -> str:
        if package == _DIRECTML:
            return '; sys_platform == "win32"'
        return '; sys_platform != "win32"' if _DIRECTML in builds and package.startswith("onnxruntime") else ""

    return [f"{package}{versions}{marker(package)}" for package, versions in merged.items()], ()


def _is_build(package: str) -> bool:
    return package.startswith("onnxruntime") and not package.startswith("onnxruntime-ep-")


def _record(members: Mapping[str, Content], own_name: str) -> bytes:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    for name, content in members.items():
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as stream:
            digest = base64.urlsafe_b64encode(hashlib.file_digest(stream, "sha256").digest()).decode().rstrip("=")
            table.writerow([name, f"sha256={digest}", stream.seek(0, io.SEEK_END)])
    table.writerow([own_name, "", ""])
    return text.getvalue().encode()


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
