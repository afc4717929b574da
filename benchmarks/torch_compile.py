"""Times a user's own training loop on the CPU: eager, with Inductor, and with accelc's backend, in alternating rounds.

A step is the forward pass, the loss, the backward pass and the optimiser. Each contender has a process of its own.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module

from accelc.measure.rounds import Rounds, percentile_ms, speedup
from accelc.support.timing import time_calls
from accelc.workers.worker import Worker

MODELS, BACKENDS = ("resnet18", "distilbert"), ("accelc", "eager", "inductor")
ROUNDS = 9


class Loop:
    def __init__(self, name, backend):
        started = time.perf_counter()
        import torch

        torch.manual_seed(0)
        if name == "resnet18":
            model = import_module("torchvision.models").resnet18(num_classes=10)
            images, labels = torch.randn(32, 3, 64, 64), torch.randint(10, (32,))
            self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
            self._loss = lambda: torch.nn.functional.cross_entropy(run(images), labels)
        else:
            library = import_module("transformers")
            model = library.DistilBertForSequenceClassification(library.DistilBertConfig())
            tokens, labels = torch.randint(1000, 30_000, (8, 128)), torch.randint(2, (8,))
            mask = (torch.arange(128) < torch.arange(72, 129, 8)[:, None]).long()
            self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)  # as a Trainer makes it
            self._loss = lambda: run(input_ids=tokens, attention_mask=mask, labels=labels).loss
        options = {"options": {"target": "cpu", "require_device": True}} if backend == "accelc" else {}
        run = model if backend == "eager" else torch.compile(model, backend=backend, **options)
        self._first = self.step(), time.perf_counter() - started

    def first(self):
        return self._first

    def step(self):
        self._optimizer.zero_grad()
        (loss := self._loss()).backward()
        self._optimizer.step()
        return loss.item()

    def time(self, calls):
        return time_calls(self.step, calls)


def compare(name, backends):
    with ExitStack() as stack:
        loops = {each: stack.enter_context(Worker(timeout=1800)).keep(Loop, name, each) for each in backends}
        timing = Rounds({backend: partial(loop.call, Loop.time) for backend, loop in loops.items()})
        timing.run(ROUNDS)
        for error in timing.failures.values():
            raise error
        for backend, loop in loops.items():
            (loss, seconds), times = loop.call(Loop.first), timing.times[backend]
            ratio = speedup(timing.times[backends[0]], times)
            print(
                f"{name}, {backend}: {percentile_ms(times, 50):.0f} ms. {backends[0]} is {ratio.value:.2f} "
                f"({ratio.low:.2f}-{ratio.high:.2f}) times as fast. First loss {loss:.4f}, after {seconds:.0f} s.",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    given = parser.parse_args()
    for name in given.models:
        import_module("torch_compile").compare(name, given.backends)  # workers cannot find a class in __main__


if __name__ == "__main__":
    main()
