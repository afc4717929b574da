"""`accelc compile` and `accelc tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import accelc
from accelc.cli import options
from accelc.cli.output import console, print_json, reporting
from accelc.cli.setup import offer_environments


def compile_model(
    model: Annotated[
        str, Argument(help="A built-in name, file.py:name, hf:ORG/NAME, timm:NAME, torchvision:NAME or a model file.")
    ],
    targets: options.Targets = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The artifact's folder.", show_default="artifacts/MODEL")
    ] = None,
    engine: options.Engine = None,
    provider: options.Provider = None,
    require_device: options.RequireDevice = False,
    budget: options.Budget = "60s",
    trial_timeout: options.TrialTimeout = "10m",
    logs: options.Logs = Path("tuning_logs"),
    fresh: options.Fresh = False,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    trust: options.Trust = False,
    shapes: options.Shapes = None,
    batch: options.Batch = None,
    dynamic: options.Dynamic = None,
    inputs: options.Inputs = None,
    precision: Annotated[str, Option(help="fp32, fp16, int8 or auto. fp32 always competes.")] = "fp32",
    calibration: options.Calibration = None,
    tolerance: options.Tolerance = None,
    train: Annotated[bool, Option("--train", help="Compile a whole training step, for `accelc train`.")] = False,
    loss: options.Loss = None,
    optimizer: options.Optimizer = None,
    lr: options.Lr = None,
    momentum: options.Momentum = None,
    weight_decay: options.WeightDecay = None,
    freeze: options.Freeze = None,
    clip: options.Clip = None,
    fleet: options.Fleet = None,
    credentials: options.Credentials = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Export, tune and check a model, and write an artifact."""
    with reporting(verbose, as_json):
        if fleet is None:
            offer_environments(targets or (), yes)
        artifact = accelc.compile(
            model,
            target=targets,
            out=out,
            engine=engine,
            provider=provider,
            require_device=require_device,
            budget=budget,
            trial_timeout=trial_timeout,
            logs=logs,
            fresh=fresh,
            weights=weights,
            random_weights=random_weights,
            trust=trust,
            shape=shapes or (),
            batch=batch,
            dynamic=dynamic or (),
            inputs=inputs,
            precision=precision,
            calibration=calibration,
            tolerance=tolerance,
            train=train,
            loss=loss,
            optimizer=optimizer,
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            freeze=freeze or (),
            clip=clip,
            fleet=fleet,
            credentials=credentials,
        )
    _print(artifact, as_json)


def tune(
    folder: options.ArtifactFolder,
    targets: options.Targets = None,
    engine: options.Engine = None,
    provider: options.Provider = None,
    require_device: options.RequireDevice = False,
    budget: options.Budget = "60s",
    trial_timeout: options.TrialTimeout = "10m",
    logs: options.Logs = Path("tuning_logs"),
    fresh: options.Fresh = False,
    tolerance: options.Tolerance = None,
    fleet: options.Fleet = None,
    credentials: options.Credentials = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Tune an artifact on this machine, without its source model."""
    with reporting(verbose, as_json):
        if fleet is None:
            from accelc.artifact.archives import manifest_of

            offer_environments(targets or [variant.target for variant in manifest_of(folder).variants], yes)
        artifact = accelc.tune(
            folder,
            target=targets,
            engine=engine,
            provider=provider,
            require_device=require_device,
            budget=budget,
            trial_timeout=trial_timeout,
            logs=logs,
            fresh=fresh,
            tolerance=tolerance,
            fleet=fleet,
            credentials=credentials,
        )
    _print(artifact, as_json)


def _print(artifact: "accelc.Artifact", as_json: bool) -> None:
    from accelc.reports.terminal import compile_report
    from accelc.runtime.records import to_json

    if as_json:
        print_json(to_json(artifact.manifest))
    else:
        console().print(compile_report(artifact.path, artifact.manifest, artifact.new_variants))
