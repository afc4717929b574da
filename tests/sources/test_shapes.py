"""The parsers of `--shape`, `--batch` and `--dynamic`, and the sets of shapes that they lead to."""

import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelc import InputError
from accelc.runtime.tensors import AxisRange
from accelc.sources.layouts import inputs_like, plan_layouts
from accelc.sources.options import GivenAxis, GivenShape, SourceOptions, parse_batch, parse_dynamic, parse_shape
from accelc.sources.origins import locate

SIZE = st.integers(1, 10**6)
SIZES = st.lists(SIZE, min_size=1, max_size=5)
NAMES = st.sampled_from(["x", "input:0", "serving/input_1:0", "a.b", "0", "图像", "my input", "a=b"])
NEAR_MISSES = st.text() | st.text("0123456789x×,.:=-[]() ²٣")


@given(
    NAMES | st.none(),
    SIZES,
    st.sampled_from(["x", "X", "×", " × ", ",", ", ", " ", "*", "\N{FULLWIDTH COMMA}"]),
    st.sampled_from(["{}", "[{}]", "({})", " {} ", "'{}'", "torch.Size([{}])"]),
)
def test_a_shape_is_read_however_it_is_typed(name, sizes, separator, wrapping):
    text = (f"{name}=" if name else "") + wrapping.format(separator.join(map(str, sizes)))
    assert parse_shape(text) == GivenShape(name, tuple(sizes))


@given(SIZES, st.sampled_from([",", ", ", " "]))
def test_batch_sizes_come_in_order_and_once_each(sizes, separator):
    assert parse_batch(separator.join(map(str, sizes))) == tuple(dict.fromkeys(sizes))


@given(NAMES, st.integers(-4, 4), st.none() | st.tuples(SIZE, SIZE).map(sorted))
def test_a_dynamic_axis_is_read_whatever_its_inputs_name(name, axis, ends):
    text = f"{name}:{axis}" + ("={}..{}".format(*ends) if ends else "")
    assert parse_dynamic(text) == GivenAxis(name, axis, ends and AxisRange(*ends))


@pytest.mark.parametrize("parse", [parse_shape, parse_batch, parse_dynamic])
@given(NEAR_MISSES)
def test_any_text_is_read_or_refused(parse, text):
    with suppress(InputError):
        parse(text)


@given(st.text() | st.text("abhf.py:/\\~\0 "))
def test_any_model_argument_is_found_or_refused(text):
    with suppress(InputError):
        locate(text, SourceOptions())


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *[(parse_shape, text) for text in ("", "x=", "1x0x3", "-1x3", "1xx3", "1.5x3", "Nx3", "[1, 3")],
        *[(parse_batch, text) for text in ("", "0", "1,,2", "1.5", "1,000", "8k")],
        *[(parse_dynamic, text) for text in ("x", "x:", "x:0=8..2", "x:0=0..4", "x:0=4")],
    ],
)
def test_what_is_malformed_is_quoted_back(parse, text):
    with pytest.raises(InputError, match=re.escape(repr(text))):
        parse(text)


def planned(**options):
    inputs = inputs_like({"image:0": np.zeros((2, 3, 8)), "a/b": np.zeros((2, 5))})
    return [[spec.shape for spec in layout.specs] for layout in plan_layouts(inputs, SourceOptions(**options))]


def test_each_batch_size_gets_a_layout_and_a_dynamic_batch_one_more():
    assert planned(batch=(1, 8), dynamic=("image:0:0=1..16",)) == [
        [(1, 3, 8), (1, 5)],
        [(8, 3, 8), (8, 5)],
        [("batch", 3, 8), ("batch", 5)],
    ]


def test_a_shape_for_one_input_gives_the_others_its_batch():
    assert planned(shapes=("a/b=4x7",)) == [[(4, 3, 8), (4, 7)]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": ("imag:0=2x3x8",)}, "no input 'imag:0'.*\n.*image:0"),
        ({"shapes": ("2x3",)}, r"expected \[batch, 3, 8\], given \[2, 3\]"),
        ({"shapes": ("2x3x8", "4x5")}, "others make it"),
        ({"dynamic": ("a/b:2",)}, "has no axis 2"),
        ({"dynamic": ("a/b:0=1..4",), "batch": (8,)}, "--batch 8 is outside the range 1..4"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        planned(**options)
