"""What training asks of its data."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from accelc.runtime.tensors import Array

_ROWS_IN_A_FINGERPRINT = 16


class Data(ABC):
    path: Path
    rows: int
    classes: tuple[str, ...] = ()
    """The labels' names, where the data gives them."""
    checksum: int = 0
    """Of what was read in full when the data was opened, the labels among it."""

    @abstractmethod
    def read(self, rows: Array) -> dict[str, Array]:
        """These rows of each input, in its type."""

    def batches(self, parts: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Reads each while the caller works on the one before."""
        with ThreadPoolExecutor(1) as reader:
            waiting = None
            for rows in parts:
                ready, waiting = waiting, reader.submit(self.read, rows)
                if ready:
                    yield ready.result()
            if waiting:
                yield waiting.result()

    def fingerprint(self) -> str:
        """Tells other data from this, wherever it lies, by its labels and a sample of its rows."""
        sampled = self.read(np.linspace(0, self.rows - 1, _ROWS_IN_A_FINGERPRINT, dtype=np.int64))
        content = b"".join(array.tobytes() for array in sampled.values())
        return f"{self.rows}-{self.checksum}-{hashlib.sha256(content).hexdigest()[:16]}"
