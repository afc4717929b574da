"""The machines of a fleet, and what each offers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from accelc.runtime.records import to_json

if TYPE_CHECKING:
    from accelc.fleet.host import Advertisement, Offer


def describe_member(advertisement: "Advertisement") -> dict[str, Any]:
    targets = [_describe_target(name, offers) for name, offers in advertisement.targets.items()]
    return {"name": advertisement.name, **to_json(advertisement.machine), "targets": targets}


def member_lines(member: dict[str, Any]) -> Iterator[str]:
    yield f"{member['name']} ({member['id'][:6]}): {member['cores']} cores, {member['system']}"
    for target in member["targets"]:
        if target["available"]:
            yield f"  {target['name']}: {target['device']}, with {', '.join(target['engines'])}"


def _describe_target(name: str, offers: "list[Offer]") -> dict[str, Any]:
    if (device := offers[0].device) is None:
        return {"name": name, "available": False, "reason": offers[0].reason}
    engines = list(dict.fromkeys(offer.engine for offer in offers if offer.device))
    return {"name": name, "available": True, "device": device.label, "engines": engines}
