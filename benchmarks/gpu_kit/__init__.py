"""Checks, tunes and times accelc's GPU kernels on a machine with an NVIDIA card, PyTorch and no network.

    python -m benchmarks.gpu_kit.make               # here, where TVM is: writes gpu-kit.pyz
    python gpu-kit.pyz FOLDER                       # there: writes a report and kernel logs
    python -m benchmarks.gpu_kit.make --logs FOLDER # here again: a kit of the winners' neighbours

`make` draws on `models`, `writing` and `packages`. A kit begins at `start`, and `run` then draws on the others.
"""
