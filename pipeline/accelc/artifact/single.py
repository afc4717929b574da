"""What the formats for other languages share: they hold one variant, and one sample to check it by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from accelc.artifact.contents import Content
from accelc.runtime.errors import InputError
from accelc.runtime.files import read_samples
from accelc.runtime.functions import MAIN
from accelc.runtime.manifest import Manifest, Variant
from accelc.runtime.ranking import ranked
from accelc.runtime.tensors import Sample, Signature, TensorSpec


@dataclass(frozen=True)
class Single:
    variant: Variant
    signature: Signature
    sample: Sample | None
    inexact: frozenset[str]
    """Outputs that cannot be compared element by element."""

    @classmethod
    def of(
        cls, manifest: Manifest, contents: Mapping[str, Content], variants: Sequence[Variant], kind: str
    ) -> "Single":
        """The one that `load` would take. Of several shapes, it is the dynamic one, or else the newest."""
        variant = max(reversed(ranked(variants)[0]), key=lambda each: manifest.export_of(each).signature.is_dynamic)
        export = manifest.export_of(variant)
        ends = (*export.signature.inputs, *export.signature.outputs)
        if export.state or export.signature.draws or any(spec.dtype.hasobject for spec in ends):
            problem = f"--format {kind} takes no model that trains, samples noise, or has strings as inputs or outputs."
            raise InputError(problem, "Make a zip or a wheel.")
        stored = contents[(variant.reduction or export).samples]
        samples = read_samples(stored) if isinstance(stored, Path) else ()
        inexact = variant.reduction.narrowing.recheck.inexact if variant.reduction else ()
        unordered = [spec.name for spec in export.signature.outputs if export.functions[MAIN].unordered]
        return cls(variant, export.signature, samples[0] if samples else None, frozenset({*inexact, *unordered}))

    def is_checked(self, output: TensorSpec) -> bool:
        return output.name not in self.inexact and output.dtype != "float16"
