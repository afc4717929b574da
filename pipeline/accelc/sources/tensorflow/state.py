"""What a TensorFlow or Keras model holds: its variables, and the attributes of the user's own layers."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from accelc.sources.state import Kept, Snapshot, is_same

_SEEDS = ("seed_generator_state", "StateVar")  # as Keras and tf.random.Generator name theirs
_BOOKKEEPING = ("_losses", "_loss_ids")  # which Keras makes anew in each call


class VariableSnapshot(Snapshot):
    def keep(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, tf.Variable):
            before = value.read_value()  # it shares the variable's memory until that is written to

            def changes() -> list[str]:
                return [] if name.endswith(_SEEDS) or is_same(before, value.read_value()) else [name]

            self.kept.append(Kept(changes, lambda: value.assign(before)))
        else:
            yield from super().keep(name, value)

    def changes(self) -> list[str]:
        return [name for name in super().changes() if not name.endswith(_BOOKKEEPING)]
