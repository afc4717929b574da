"""Gathers what a network's kernels read beside its inputs, as recipes for the runner."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from accelc.runtime.kernels.files import CONSTANTS, LIBRARY
from accelc.runtime.kernels.recipes import Constant, Recipe, Source

from .frontend.views import Block, View
from .shapes import round_up


def files_in(folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    return {LIBRARY: folder / "kernels.zip", CONSTANTS: folder / "constants.bin"}


class Constants:
    """A weight that the graph stores stays in its file. The others go into `path`, each only once."""

    def __init__(self, path: Path) -> None:
        self._path, self._sources = path, dict[bytes, Source]()
        path.write_bytes(b"")

    def whole(self, block: Block) -> Recipe:
        if block.recipe:
            return block.recipe
        assert block.content is not None
        content = np.ascontiguousarray(block.content).reshape(-1)
        if (digest := hashlib.sha256(content.view(np.uint8).data).digest()) not in self._sources:
            with self._path.open("ab") as file:
                self._sources[digest] = Source("", content.dtype, content.size, file.tell())
                file.write(content.view(np.uint8).data)
        return Recipe(
            content.shape, content.dtype, replace(self._sources[digest], dtype=content.dtype, count=content.size)
        )

    def seen_by(self, view: View) -> Recipe:
        return self.whole(view.block).reshape(-1).view(view.dtype).strided(view.shape, view.strides, view.offset)


class WeightMemory:
    """Gives each recipe a place in the memory that the runner fills."""

    def __init__(self, alignment: int) -> None:
        self.size, self._alignment, self._places = 0, alignment, dict[Recipe, Constant]()

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(self._places.values())

    def offset_of(self, recipe: Recipe, size: int) -> int:
        if recipe not in self._places:
            self._places[recipe] = Constant(self.size, recipe)
            self.size += round_up(size, self._alignment)
        return self._places[recipe].offset
