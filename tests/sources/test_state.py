import numpy as np
import pytest
import torch
from torch import nn

from accelc.sources.options import SourceOptions
from accelc.sources.origins import live_origin

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def changed(model, example=X):
    loaded = live_origin(model).load(example, SourceOptions())
    return loaded.changed_by_a_call({loaded.inputs[0].name: example})


def two_results(model, example=X):
    loaded = live_origin(model).load(example, SourceOptions())
    with loaded.running() as run:
        return [next(iter(run({loaded.inputs[0].name: example.copy()}).values())).copy() for _ in range(2)]


class Memory:
    def __init__(self):
        self.total = np.zeros(4, np.float32)


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(4))
        self.count, self.last, self.history, self.memory, self.step = 0, None, [], Memory(), step

    def forward(self, x):
        self.step(self, x)
        held = self.mean + self.count + len(self.history) + torch.tensor(self.memory.total)
        return x * self.weight + held + (0 if self.last is None else self.last)


STEPS = {
    "buffer written": ("mean", lambda self, x: self.mean.add_(x[0])),
    "buffer replaced": ("mean", lambda self, x: setattr(self, "mean", self.mean + x[0])),
    "weight written": ("weight", lambda self, x: self.weight.data[1:].mul_(2)),
    "weight's data replaced": ("weight", lambda self, x: setattr(self.weight, "data", self.weight * 2)),
    "number": ("count", lambda self, x: setattr(self, "count", self.count + 1)),
    "list": ("history", lambda self, x: self.history.append(x)),
    "last input": ("last", lambda self, x: setattr(self, "last", x)),
    "first input": ("last", lambda self, x: setattr(self, "last", x if self.last is None else self.last)),
    "array in an object": ("memory.total", lambda self, x: np.add(self.memory.total, 1, out=self.memory.total)),
}


@pytest.mark.parametrize("kind", STEPS)
def test_what_a_module_changes_is_named_and_put_back(kind):
    name, step = STEPS[kind]
    model = nn.Sequential(nn.Identity(), Holder(step))
    assert changed(model) == [f"1.{name}"]
    two_results(model)
    model[1].step = lambda *_: None
    assert torch.equal(model(torch.tensor(X)), torch.tensor(X))


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x: setattr(self, "last", torch.arange(4.0) if self.last is None else self.last),
        lambda self, x: self.weight.data.clamp_(max=0.5),
        lambda self, x: x.add_(torch.randn(4)),
        lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
)
def test_a_cache_a_write_that_settles_and_noise_are_not_state(step):
    model = Holder(step)
    assert changed(model) == []
    assert model.last is None
    assert model.weight.tolist() == [1] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscripts_attributes_are_seen():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.dense = 0, nn.Linear(4, 4)

        def forward(self, x):
            self.count += 1
            return self.dense(x) * self.count

    model = torch.jit.script(nn.Sequential(Counter()))
    assert changed(model) == ["0.count"]
    assert getattr(model, "0").count == 0


@pytest.mark.xdist_group("sources-tensorflow")
class TestTensorFlow:
    @pytest.fixture
    def keras(self):
        pytest.importorskip("tensorflow")
        return pytest.importorskip("keras")

    def test_a_stateful_layer_is_named_even_from_zeros_and_is_put_back(self, keras):
        layer = keras.layers.LSTM(3, stateful=True, name="memory")
        model = keras.Sequential([keras.Input(batch_shape=(1, 2, 4)), layer], name="net")
        assert changed(model, X[None] * 0) == ["net/memory/rnn_state"]
        assert not np.allclose(*two_results(model, X[None]))
        assert not np.any(layer.states)

    def test_a_layers_own_attributes_and_variables_are_named_and_its_seed_is_not(self, keras):
        class Counter(keras.layers.Layer):
            def __init__(self):
                super().__init__(name="counter")
                self.count, self.dropout = 0, keras.layers.Dropout(0.5)
                self.total = self.add_weight(shape=(), initializer="zeros", name="total", trainable=False)

            def call(self, x):
                self.count += 1
                self.total.assign_add(1)
                self.add_loss(keras.ops.sum(x))
                return self.dropout(x, training=True) * self.count

        layer = Counter()
        layer(X)
        assert changed(layer) == ["counter/total", "counter.count"]
        assert (layer.count, float(layer.total.value)) == (1, 1)

    def test_a_variable_that_a_function_assigns_is_named(self, keras):
        import tensorflow as tf

        total, gain = tf.Variable(tf.zeros(4), name="total"), tf.Variable(2.0, name="gain")
        assert changed(tf.function(lambda x: gain * total.assign_add(x[0]))) == ["total"]
        assert not total.numpy().any()
