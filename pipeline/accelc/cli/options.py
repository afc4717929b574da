"""The options that several commands share. A field has the name of its keyword in `accelc.compile`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from accelc.cli.command import Flags

# Written out, since to import the real lists would make `--help` slow. A test holds them equal.
TARGET_NAMES = "cpu, dml, rocm, cuda, webgpu, opencl"
ENGINE_NAMES = "ort, openvino, tinygrad, tvm"
PROVIDER_NAMES = (
    "cpu, openvino, llvm, dml, amdgpu, tensorrt-rtx, qnn, d3d12, vulkan, rocm, migraphx, amd, hip, cuda, tensorrt, "
    "nvidia, webgpu, metal, opencl"
)
PRECISION_NAMES = "fp32, fp16, bf16, int8, w8, w4"
LOSS_NAMES = "cross-entropy, mse, bce, model"
OPTIMIZER_NAMES = "sgd, adam, adamw, rmsprop"
SAMPLE_FORMS = ".npz, .npy, .csv, .txt, images or ONNX test data"

ArtifactPath = Annotated[Path, Argument(metavar="ARTIFACT", help="A folder that `accelc compile` made, or its zip.")]
MetricName = Annotated[
    str | None,
    Option(
        metavar="NAME[=BOUND]",
        help="What judges a reduced precision: top1, cosine, kl, detections or FILE.py:NAME.",
        show_default="what fits the output",
    ),
]
Yes = Annotated[bool, Option("--yes", "-y", help="Agree to install what is needed, without being asked.")]
OneTarget = Annotated[
    str | None,
    Option("--target", "-t", metavar="NAME", help=f"Use this: {TARGET_NAMES}.", show_default="the best that works"),
]
OnePrecision = Annotated[str | None, Option(metavar="NAME", help=f"Use this precision: {PRECISION_NAMES}.")]
Threads = Annotated[int | None, Option(metavar="N", help="Use so many on the CPU.", show_default="the usable cores")]
Strict = Annotated[bool, Option("--strict", help="Fail in the place of any fallback.")]
CalibrationPath = Annotated[
    Path | None, Option(metavar="PATH", help="Real samples for int8, w8 and w4, in the forms of --inputs.")
]
CredentialsPath = Annotated[Path | None, Option(metavar="DIR", help="The folder that `accelc fleet init` made.")]


@dataclass(frozen=True)
class TrialFlags(Flags):
    title = "Targets and search"

    target: Annotated[
        list[str] | None,
        Option("--target", "-t", metavar="NAME", help=f"{TARGET_NAMES}. dml:1 picks a device. Repeatable."),
    ] = None
    engine: Annotated[str | None, Option(metavar="NAME", help=f"Try only this engine: {ENGINE_NAMES}.")] = None
    provider: Annotated[str | None, Option(metavar="NAME", help=f"Try only this provider: {PROVIDER_NAMES}.")] = None
    tolerance: Annotated[
        float | None,
        Option(metavar="X", help="The largest error allowed, relative to its channel.", show_default="1e-4 in fp32"),
    ] = None
    trial_timeout: Annotated[str, Option(metavar="TIME", help="How long one step of a trial may take.")] = "10m"
    logs: Annotated[Path, Option(metavar="DIR", help="The folder of tuning logs.")] = Path("tuning_logs")
    fresh: Annotated[bool, Option("--fresh", help="Ignore all logs, the shipped ones too.")] = False


@dataclass(frozen=True)
class SearchFlags(TrialFlags):
    arch: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Carry accelc's own kernels for this too: neon, gfx1100, sm_89 or the like. Repeatable.",
        ),
    ] = None
    threads: Annotated[
        int | None, Option(metavar="N", help="Tune for so many threads on the CPU.", show_default="the usable cores")
    ] = None
    winograd: Annotated[
        bool | None,
        Option(
            "--winograd/--no-winograd",
            help="Allow a faster convolution that spreads NaN and 'no data' pixels.",
            show_default="unless a sample has such pixels",
        ),
    ] = None
    budget: Annotated[str, Option(metavar="TIME", help="Search time for each target, such as 0, 90s or 10m.")] = "60s"
    require_device: Annotated[
        bool, Option("--require-device", help="Fail if a target's device is absent, instead of preparing for it.")
    ] = False


@dataclass(frozen=True)
class ModelFlags(Flags):
    title = "Model"

    weights: Annotated[Path | None, Option(metavar="FILE", help="Weights to load into the model.")] = None
    random_weights: Annotated[bool, Option("--random-weights", help="Use seeded weights, and download none.")] = False
    trust: Annotated[bool, Option("--trust", help="Allow pickled modules and a hub's code to run.")] = False
    inputs: Annotated[Path | None, Option(metavar="PATH", help=f"Real samples to check on: {SAMPLE_FORMS}.")] = None
    shape: Annotated[list[str] | None, Option(metavar="[NAME=]1x3x224x224", help="An input's shape. Repeatable.")] = (
        None
    )
    batch: Annotated[str | None, Option(metavar="1,8", help="Batch sizes.")] = None
    tokenizer: Annotated[
        Path | None, Option(metavar="PATH", help="A tokenizer.json, for text.", show_default="the model's own")
    ] = None


@dataclass(frozen=True)
class ImageFlags(Flags):
    title = "Images"

    scale: Annotated[
        str | None,
        Option(
            metavar="X", help="Multiply pixels of 0 to 255 by this, such as 1 or 1/255.", show_default="the model's"
        ),
    ] = None
    mean: Annotated[str | None, Option(metavar="X[,X,X]", help="Then subtract this, for all or each channel.")] = None
    std: Annotated[str | None, Option(metavar="X[,X,X]", help="Then divide by this deviation.")] = None


@dataclass(frozen=True)
class ExportFlags(ModelFlags):
    dynamic: Annotated[
        list[str] | None, Option(metavar="NAME:AXIS[=MIN..MAX]", help="An axis that may vary. Repeatable.")
    ] = None


@dataclass(frozen=True)
class PrecisionFlags(Flags):
    title = "Precision"

    precision: Annotated[
        str, Option(metavar="NAME", help=f"{PRECISION_NAMES}, or auto for those that are faster. fp32 is kept.")
    ] = "fp32"
    calibration: CalibrationPath = None
    metric: MetricName = None


@dataclass(frozen=True)
class RecipeFlags(Flags):
    title = "Training"

    loss: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{LOSS_NAMES} (its own output), or FILE.py:NAME.", show_default="cross-entropy"),
    ] = None
    optimizer: Annotated[
        str | None, Option(metavar="NAME", help=f"{OPTIMIZER_NAMES}; model takes a Keras model's.", show_default="adam")
    ] = None
    lr: Annotated[float | None, Option(metavar="X", help="Learning rate.", show_default="0.001; 0.01 for sgd")] = None
    momentum: Annotated[float | None, Option(metavar="X", help="Momentum, or Adam's first beta.")] = None
    weight_decay: Annotated[float | None, Option(metavar="X", help="As the source framework applies it.")] = None
    freeze: Annotated[list[str] | None, Option(metavar="GLOB", help="Weights not to train. Repeatable.")] = None
    clip: Annotated[float | None, Option(metavar="X", help="Keep weights, not gradients, between -X and X.")] = None
    clip_norm: Annotated[float | None, Option(metavar="X", help="Scale the gradients down to this length.")] = None
    accumulate: Annotated[int | None, Option(metavar="N", help="Update by the mean gradient of N steps.")] = None
    class_weights: Annotated[str | None, Option(metavar="W,W,...", help="One for each class.")] = None
    label_smoothing: Annotated[float | None, Option(metavar="X", help="The share to spread over all classes.")] = None


@dataclass(frozen=True)
class GenerationFlags(Flags):
    title = "Generating"

    generate: Annotated[
        bool, Option("--generate", help="Compile a language, speech or diffusion model for `accelc generate`.")
    ] = False
    context: Annotated[
        int | None,
        Option(metavar="N", help="The most tokens of a prompt and its reply.", show_default="the model's, up to 4096"),
    ] = None


@dataclass(frozen=True)
class FleetFlags(Flags):
    title = "Fleet"

    fleet: Annotated[str | None, Option(metavar="HOST:PORT", help="Run the trials on this fleet's machines.")] = None
    credentials: CredentialsPath = None
