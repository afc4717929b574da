"""Exports a kit's models with seeded weights, through the steps that `accelc compile` takes."""

from dataclasses import replace

import torch

from accelc.graph.canonical import make_canonical
from accelc.graph.fold import fold
from accelc.graph.store import save_graph
from accelc.precision.half import Half
from accelc.precision.probe import Probe
from accelc.runtime.errors import CheckError
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.origins import live_origin

from . import peer, seeds
from .contest import BOUNDS, error_of
from .kit import Case


def export(model, batches, precisions, small, folder):
    """Gives each case with the path of its graph."""
    module, shapes = _MODULES[model](small)
    weights, cases = _seed(module.eval()), []
    for batch in batches:
        case = Case(model, batch, "fp32", {name: (batch, *shape) for name, shape in shapes.items()}, weights)
        feeds = seeds.feeds(case.inputs)
        source = live_origin(module).load({name: torch.from_numpy(feeds[name]) for name in feeds}, SourceOptions())
        if batch == batches[0]:
            _require_same_as_peer(source, case, feeds)
        conversion = source.convert(Layout(source.inputs), feeds)
        make_canonical(conversion.model, conversion.parameters)
        fold(conversion.model)
        graphs = {"fp32": save_graph(conversion.model, folder)}
        if "fp16" in precisions:
            half = Half(graphs["fp32"], [feeds], Probe(folder))
            fold(narrowed := half.narrowed(half.layers))
            graphs["fp16"] = save_graph(narrowed, folder)
        cases += [(replace(case, precision=precision), graphs[precision].file.path) for precision in precisions]
    return cases


def _seed(module):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.from_numpy(seeds.weight(name, tuple(parameter.shape))))
        for norm in module.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.running_var.fill_(1 - norm.eps)
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


def _require_same_as_peer(source, case, feeds):
    """On the card it would be too late to find out."""
    with source.serving() as run:
        (result,) = run(feeds).values()
    if not (error := error_of(result, peer.reference(case, "cpu", torch.float32))) < BOUNDS["fp32"]:
        raise CheckError(f"PyTorch's side of the comparison differs from the model by {error:.2g}.")


def _product(small):
    side = 64 if small else 4096
    return torch.nn.Linear(side, side, bias=False), {"input": (side, side)}


def _resnet(small):
    from timm.models.resnet import Bottleneck, ResNet

    from accelc_models.resnet import resnet50

    if small:
        return ResNet(Bottleneck, (2, 1, 1, 1), num_classes=10, channels=(8, 8, 8, 8)), {"x": (3, 32, 32)}
    module, (image,) = resnet50(pretrained=False)
    return module, {"x": tuple(image.shape[1:])}


def _distilbert(small):
    from accelc_models import distilbert as bert

    if small:
        sizes = bert.DistilBertConfig(vocab_size=1000, n_layers=1, n_heads=2, dim=128, hidden_dim=64)
        module, tokens = bert.DistilBertForSequenceClassification(sizes), 16
    else:
        module, tokens = bert.distilbert(pretrained=False)[0], bert.TOKENS
    return module, dict.fromkeys(("input_ids", "attention_mask"), (tokens,))


_MODULES = {"product": _product, "resnet": _resnet, "distilbert": _distilbert}
