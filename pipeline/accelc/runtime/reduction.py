"""What an artifact keeps of a reduced precision."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Agreement:
    """How often the top class is fp32's: in all, and where fp32 gives it a probability over a half."""

    rows: int
    agreed: int
    confident_rows: int
    confident_agreed: int


@dataclass(frozen=True)
class Narrowing:
    """How much of a graph is in fp16 or int8."""

    narrow_layers: int
    float_layers: tuple[str, ...]
    agreement: Agreement | None = None
    """On held-out samples, as the CPU computed them."""


@dataclass(frozen=True)
class StoredReduction:
    """The graph in a reduced precision, before any target's rewrites, and the samples that it is checked on."""

    graph: str
    samples: str
    narrowing: Narrowing
