"""A kit's first file. It unpacks the others, since native code cannot be loaded from an archive."""

import ctypes
import os
import sys
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

_CONTAINER_DRIVER = {
    "VK_DRIVER_FILES": Path("/usr/local/nvidia/share/vulkan/icd.d/nvidia_icd.json"),
    "__EGL_VENDOR_LIBRARY_FILENAMES": Path("/usr/local/nvidia/share/glvnd/egl_vendor.d/10_nvidia.json"),
}
"""Where some containers have NVIDIA's driver, and no loader looks for it."""


def main():
    started = time.monotonic()
    with TemporaryDirectory(prefix="gpu-kit-", ignore_cleanup_errors=True) as folder:
        with zipfile.ZipFile(sys.path[0]) as archive:
            archive.extractall(folder)
        sys.path[0] = os.environ["TMPDIR"] = folder  # a worker that is killed leaves its files behind
        _offer_libraries(Path(folder, "libraries"))
        _keep_bytecode(Path(folder, "bytecode"))
        from benchmarks.gpu_kit import run

        return run.main(Path(folder), started)


def _offer_libraries(folder):
    """To the workers, and only those that the system lacks."""
    for path in list(folder.glob("*.so.*")):
        try:
            ctypes.CDLL(path.name)
        except OSError:
            continue
        path.unlink()
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(folder))))
    for name, path in _CONTAINER_DRIVER.items():
        if path.exists():
            os.environ.setdefault(name, str(path))


def _keep_bytecode(folder):
    """Where PyTorch was installed without any, each worker would spend a quarter of a minute on compiling it."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if (torch := find_spec("torch")) and not Path(torch.cached).exists():
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder)


if __name__ == "__main__":
    sys.exit(main())
