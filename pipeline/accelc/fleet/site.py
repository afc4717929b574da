"""A fleet as the place where a command's trials run."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from distributed import Client

from accelc.fleet.client import ask_scheduler, connect, find_members
from accelc.fleet.member import Member, MemberLostError
from accelc.fleet.search import Claims, SharedSearch
from accelc.runtime.errors import AccelcError, AccelcWarning, UnavailableError
from accelc.support import progress
from accelc.support.machine import Machine
from accelc.targets.registry import Target
from accelc.targets.survey import Survey
from accelc.tuning.sites import Answer, Site
from accelc.tuning.tuner import Tuner
from accelc.tuning.variants import NewVariant


@contextmanager
def open_fleet(address: str, credentials: Path | None) -> Iterator["Fleet"]:
    progress.step(f"Asking the fleet at {address} what it has")
    with connect(address, credentials) as client:
        members, refusals = find_members(client)
        if not members:
            hint = "Install the same versions on each." if refusals else "Run `accelc fleet join` on each machine."
            raise UnavailableError("\n".join([f"The fleet at {address} has no machine to use.", *refusals]), hint)
        for refusal in refusals:
            warnings.warn(f"{refusal} It is left out.", AccelcWarning, stacklevel=2)
        yield Fleet(client, members)


class Fleet(Site):
    def __init__(self, client: Client, members: Sequence[Member]) -> None:
        self.members = list(members)
        self._client = client
        self._holders: dict[int, list[tuple[Member, Survey]]] = {}

    def survey(self, target: Target, index: int | None) -> Survey:
        """Of the hardware on offer: real before software, then whichever most machines have."""
        kinds: dict[str, list[tuple[Member, Survey]]] = {}
        reasons = []
        for member in self.members:
            try:
                found = member.survey(target, index)
            except (AccelcError, MemberLostError) as error:
                reasons.append(f"{member.name}: {error.args[0]}")
                continue
            if found.device:
                hardware = [(route.key, replace(route.device, index=0)) for route in found.working]
                kinds.setdefault(repr(hardware), []).append((member, found))
            else:
                reasons.append(f"{member.name}: {found.routes[0].reason}")
        if not kinds:
            raise UnavailableError(
                "\n".join([f"No machine in the fleet has {target.name}.", *reasons[:5]]),
                "Run `accelc doctor` on the machine that should have it, then `accelc fleet join` again.",
            )
        alike = max(kinds.values(), key=lambda kind: (kind[0][1].is_real, len(kind)))
        self._holders[id(alike[0][1])] = alike
        return alike[0][1]

    def present_targets(self) -> list[Survey]:
        targets = {found.target.name: found.target for member in self.members for found in member.present_targets()}
        return [self.survey(target, None) for target in targets.values()]

    def variants_for(self, tuner: Tuner, found: Survey) -> list[NewVariant]:
        """Spreads the search over all machines alike. One of them finishes it and runs the final comparison."""
        surveys = dict(self._holders[id(found)])
        while alive := [member for member in surveys if not member.lost]:
            with self.claimed(alive) as members:
                if len(members) > 1:
                    self.spread(tuner, {member: surveys[member] for member in members}, SharedSearch.run)
                for member in members:
                    if not member.lost:
                        for variants in self._each([member], lambda last: tuner.variants_for(surveys[last])):
                            return variants
        raise self._all_lost(f"Every machine with {found.target.name}")

    def spread(self, tuner: Tuner, surveys: dict[Member, Survey], work: Callable[[SharedSearch], None]) -> None:
        claims, members = Claims(), list(surveys)

        def take_part(member: Member) -> None:
            share = members.index(member), len(members)
            with tuner.search(surveys[member], partial(SharedSearch, claims, share)) as search:
                work(search)

        self._each(members, take_part)

    def on_each_machine(self, work: Callable[[Site, Machine], Answer]) -> list[Answer]:
        waiting, results = list(self.members), []
        while waiting := [member for member in waiting if not member.lost]:
            with self.claimed(waiting) as members:
                results += self._each(members, lambda member: work(member, member.advertisement.machine))
            waiting = [member for member in waiting if member not in members]
        if not results:
            raise self._all_lost("Every machine")
        return results

    def _each(self, members: Sequence[Member], work: Callable[[Member], Answer]) -> list[Answer]:
        """Works on all at once, and gives the results of those that were not lost."""
        results = []
        with ThreadPoolExecutor(max(1, len(members))) as pool:
            futures = {member: pool.submit(work, member) for member in members}
            try:
                for member, future in futures.items():
                    try:
                        results.append(future.result())
                    except MemberLostError:
                        self._report_loss(member)
            except BaseException:
                for member in members:
                    if not futures[member].done():
                        member.abandon()  # or the pool would wait for its work to end
                raise
        return results

    @contextmanager
    def claimed(self, wanted: Sequence[Member]) -> Iterator[list[Member]]:
        """Those that are free, waiting until there is one. Holding some while waiting for others could deadlock."""
        with ExitStack() as stack:
            claimed: list[Member] = []
            while not claimed and (alive := [member for member in wanted if not member.lost]):
                claimed = [member for member, free in self._each(alive, lambda one: (one, one.claim())) if free]
                if not claimed:
                    progress.step("Waiting for a machine that another run is using")
                    time.sleep(2)
            for member in claimed:
                stack.enter_context(member.held())
            yield claimed

    def _report_loss(self, member: Member) -> None:
        ask_scheduler(self._client)
        message = f"{member.name} is lost ({member.lost}). Its finished trials are saved."
        warnings.warn(message, AccelcWarning, stacklevel=2)

    def _all_lost(self, which: str) -> UnavailableError:
        return UnavailableError(f"{which} is lost.", "Finished trials are saved: join one, and run the command again.")
