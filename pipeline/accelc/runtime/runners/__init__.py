"""One runner for each engine, imported on first use."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when ONNX Runtime loads
