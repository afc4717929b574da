"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_SEARCH = "Search"
_MODEL = "Model"
_TRAINING = "Training"

ArtifactFolder = Annotated[Path, Argument(metavar="ARTIFACT", help="A folder that `accelc compile` made, or its zip.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output, and nothing else.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Add tracebacks and the engines' own logs.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Agree to install what is needed, without being asked.")]
Targets = Annotated[
    list[str] | None,
    Option("--target", "-t", help="cpu, dml, rocm, cuda, webgpu or opencl; dml:1 picks a device. Repeat for several."),
]
RequireDevice = Annotated[
    bool, Option("--require-device", help="Fail if a target's device is absent, instead of preparing for it.")
]

Engine = Annotated[str | None, Option(help="Let only this engine compete.", rich_help_panel=_SEARCH)]
Provider = Annotated[str | None, Option(help="Let only this provider compete.", rich_help_panel=_SEARCH)]
Budget = Annotated[str, Option(help="Search time for each target, such as 90s or 10m.", rich_help_panel=_SEARCH)]
TrialTimeout = Annotated[str, Option(help="How long one step of a trial may take.", rich_help_panel=_SEARCH)]
Logs = Annotated[Path, Option(help="The folder of tuning logs.", rich_help_panel=_SEARCH)]
Fresh = Annotated[bool, Option("--fresh", help="Ignore all logs, the shipped ones too.", rich_help_panel=_SEARCH)]
Tolerance = Annotated[
    float | None,
    Option(
        help="The largest error allowed, relative to its channel.", show_default="1e-4 in fp32", rich_help_panel=_SEARCH
    ),
]
Fleet = Annotated[str | None, Option(metavar="ADDRESS", help="Run the trials on the machines of this fleet.")]
Credentials = Annotated[Path | None, Option(metavar="DIR", help="The folder that `accelc fleet init` made.")]

Weights = Annotated[Path | None, Option(help="Weights to load into the model.", rich_help_panel=_MODEL)]
RandomWeights = Annotated[
    bool, Option("--random-weights", help="Use seeded weights, and download none.", rich_help_panel=_MODEL)
]
Trust = Annotated[
    bool, Option("--trust", help="Allow pickled modules and a hub's code to run.", rich_help_panel=_MODEL)
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]1x3x224x224", help="An input's shape. Repeatable.", rich_help_panel=_MODEL),
]
Batch = Annotated[str | None, Option(metavar="1,8", help="Batch sizes.", rich_help_panel=_MODEL)]
Dynamic = Annotated[
    list[str] | None,
    Option(metavar="NAME:AXIS[=MIN..MAX]", help="An axis that may vary. Repeatable.", rich_help_panel=_MODEL),
]
Inputs = Annotated[
    Path | None, Option(help="Real samples to check on: .npz, .npy, images or ONNX test data.", rich_help_panel=_MODEL)
]
Calibration = Annotated[
    Path | None, Option(help="Real samples for int8 to set its ranges on, in the same forms.", rich_help_panel=_MODEL)
]

Loss = Annotated[
    str | None,
    Option(help="cross-entropy, mse, bce or model.", show_default="cross-entropy", rich_help_panel=_TRAINING),
]
Optimizer = Annotated[
    str | None, Option(help="sgd, adam, adamw or rmsprop.", show_default="adam", rich_help_panel=_TRAINING)
]
Lr = Annotated[
    float | None, Option(help="The learning rate.", show_default="0.001; 0.01 for sgd", rich_help_panel=_TRAINING)
]
Momentum = Annotated[float | None, Option(help="Momentum, or Adam's first beta.", rich_help_panel=_TRAINING)]
WeightDecay = Annotated[float | None, Option(help="As the source framework applies it.", rich_help_panel=_TRAINING)]
Freeze = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Weights that stay as they are. Repeatable.", rich_help_panel=_TRAINING),
]
Clip = Annotated[
    float | None, Option(help="Keep trained weights within plus and minus this.", rich_help_panel=_TRAINING)
]
