"""Where trials run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from accelc.runtime.errors import InputError
from accelc.support.machine import Machine, this_machine
from accelc.targets.base import Survey, Target
from accelc.targets.survey import present_targets, survey
from accelc.tuning.tuner import Tuner
from accelc.tuning.variants import NewVariant

Result = TypeVar("Result")


class Site:
    """Where devices are looked for and used: this machine. A fleet, and each machine in it, is a site too."""

    def survey(self, target: Target, index: int | None) -> Survey:
        return survey(target, index)

    def present_targets(self) -> list[Survey]:
        return present_targets()

    def variants_for(self, tuner: Tuner, found: Survey) -> list[NewVariant]:
        return tuner.variants_for(found)

    def on_each_machine(self, work: "Callable[[Site, Machine], Result]") -> list[Result]:
        return [work(self, this_machine())]


@contextmanager
def open_site(fleet: str | None, credentials: str | os.PathLike[str] | None) -> Iterator[Site]:
    if fleet is None:
        if credentials is not None:
            raise InputError("--credentials is for use with --fleet.")
        yield Site()
        return
    from accelc.fleet.site import open_fleet

    with open_fleet(fleet, None if credentials is None else Path(credentials)) as site:
        yield site
