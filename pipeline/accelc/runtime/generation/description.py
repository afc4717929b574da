"""What a generator needs to know of its model beside its graphs, all taken from the model's own files."""

from dataclasses import dataclass, field

DECODER, ENCODER = "decoder", "encoder"
DENOISER, TEXT_ENCODER, IMAGE_DECODER = "denoiser", "text encoder", "image decoder"
"""The parts that a model can have."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """Zero takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    max_tokens: int | None = None
    stops: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    forced_first: int | None = None


@dataclass(frozen=True)
class Language:
    vocabulary: int
    sampling: Sampling
    start: int | None = None
    """The token that a decoder begins with, where it has an encoder or the prompt is empty."""
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """By the names that the template knows them under."""


@dataclass(frozen=True)
class MelFilter:
    first: int
    """The lowest frequency that it weighs."""
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Speech:
    rate: int
    window: int
    hop: int
    """Both in samples."""
    frames: int
    """Those that the encoder takes at a time."""
    frames_in_a_tick: int
    """Each timestamp is a tick later than the one before."""
    filters: tuple[MelFilter, ...]
    no_timestamps: int
    """The timestamps follow this token."""
    latest_first_tick: int | None = None
    languages: dict[str, int] = field(default_factory=dict)
    """Their tokens, by their codes. A model for English alone has none."""
    transcribe: int | None = None


@dataclass(frozen=True)
class Schedule:
    spacing: str
    offset: int
    ends_at_zero: bool
    """Whether the last step leaves no noise, and not the least that the model was trained on."""
    karras: bool = False
    clip: float | None = None


@dataclass(frozen=True)
class Diffusion:
    signal: tuple[float, ...]
    """The image's share of the variance, at each time that the model was trained on."""
    predicts: str
    schedules: dict[str, Schedule]
    """By the scheduler's name. The first is the default."""


@dataclass(frozen=True)
class Generation:
    language: Language | None = None
    speech: Speech | None = None
    diffusion: Diffusion | None = None

    @property
    def main_part(self) -> str:
        return DENOISER if self.diffusion else DECODER
