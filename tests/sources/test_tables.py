"""Tables as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc import AccelcWarning, InputError
from accelc.conformance.cases import Case
from accelc.data.samples import Reader
from accelc.runtime.tensors import Signature, TensorSpec
from toolkit import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*(Skipped|title|not Unicode):accelc.AccelcWarning")

X = TensorSpec("x", (1, 3), np.dtype(np.float32))
VALUES = [[1.5, -2, 3], [4, 5.25, 6]]
CLEAN = "width,höhe,depth\n1.5,-2,3\n4,5.25,6\n"


def read(content, *specs, encoding="utf-8", name="rows.csv"):
    Path(name).write_bytes(content.encode(encoding))
    return Reader(Signature(specs or (X,), ()), {}).read(Path(name)).arrays


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n") + ",,,\n",
        f"Measured in May\n\n{CLEAN}",
        f"Measured in May,,\n,,\n{CLEAN}",
        CLEAN.partition("\n")[2],
        '"a","b","c"\n"1.5","-2","3"\n"4","5.25","6"\n',
        ",0,1,2\n0,1.5,-2,3\n1,4,5.25,6\n",
        "ID,a,name,b,c,Label\n7,1.5,Ann,-2,3,1\n8,4,Bo,5.25,6,0\n",
    ],
)
def test_a_table_is_the_same_however_it_was_saved(content):
    assert read(content)["x"].tolist() == VALUES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_is_the_same_in_any_encoding(encoding):
    assert read(CLEAN, encoding=encoding, name="ROWS.CSV")["x"].tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b,c\n1,,3\n4,5,6\n", "line 2, 'b': the cell is empty"),
        ("a,b,c\n1,2,3\n1,n/a,3\n", "line 3, 'b': 'n/a' is not a number"),
        ("a;b;c\n1,200;2;3\n", "line 2, 'a': '1,200' has a comma that may be a decimal mark"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3, has 2 cells"),
        ("a,b,c,d\n1,2,3,4\n", "has 4 columns of numbers, and the model takes x"),
        ("a,b,c\n1,2,1e60\n", "cannot be read exactly as the float32"),
        ("a,b,c\n1,2\0,3\n", "NULL byte|binary data"),
        ("a,b,c\n", "no rows of data"),
    ],
)
def test_a_table_that_cannot_be_read_for_certain_is_refused_by_its_cause(content, words):
    with pytest.raises(InputError, match=words):
        read(content)


def test_columns_go_to_the_inputs_that_they_name_and_the_others_are_counted():
    age = TensorSpec("age", (1, 1), np.dtype(np.int64))
    with pytest.warns(AccelcWarning, match="Skipped 1 of the 5 columns of rows.csv: 'note'"):
        arrays = read("x2,Age,x0,note,x1\n3,40,1,hi,2\n", X, age)
    assert (arrays["x"].tolist(), arrays["age"].tolist()) == ([[1, 2, 3]], [[40]])


def test_run_finds_the_columns_that_the_model_was_compiled_with_in_any_order():
    model = Case.parse("(float[1, 3] x) => (y) { y = Neg(x) }").save("negate.onnx")
    Path("rows.csv").write_text(CLEAN, encoding="utf-8")
    folder = accelc.compile(model, target="cpu", engine="ort", budget=0, inputs="rows.csv").path
    Path("new.csv").write_text("Depth;weight;WIDTH;Höhe\n3;9;1;2\n6;9;4;5\n", encoding="utf-8")
    assert "Sample 2:\n  y: -4, -5, -6" in in_process("run", folder, "--inputs", "new.csv").stdout
    Path("new.csv").write_text("depth,width,weight\n3,1,2\n")
    error = json.loads(in_process("run", folder, "--inputs", "new.csv", "--json", status=2).stdout)["error"]
    assert error == "new.csv has no column 'höhe'."
