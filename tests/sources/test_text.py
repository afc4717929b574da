"""Text goes through the model's own tokenizer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import accelc
from accelc import AccelcWarning, InputError
from accelc.conformance.cases import Case
from accelc.data.samples import Reader
from accelc.precision.calibration import read_calibration
from accelc.runtime.inputs.text import load_tokenizer
from accelc.sources.pytorch.descriptions import preprocessing
from accelc.support.cache import cache_folder
from toolkit import in_process, save_dense

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "##s", "cafe", ",", '"']
TEXTS = ["A good film", 'Bad films, a "bad" café']


@pytest.fixture
def tokenizer():
    made = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, model_max_length=16)
    made.save_pretrained("tiny")
    return made


@pytest.fixture
def onnx_file(tokenizer):
    """Where Hugging Face's exports lie. It gives the ids that its mask lets through."""
    Path("tiny/onnx").mkdir()
    text = "(int64[1, 12] input_ids, int64[1, 12] attention_mask) => (y) { y = Mul(input_ids, attention_mask) }"
    return Case.parse(text).save("tiny/onnx/model.onnx")


def reader_of(source):
    return Reader(source.exports[0].signature, source.info.preprocessing)


def ids_of(tokenizer, *texts):
    return tokenizer(*texts, padding="max_length", max_length=12, truncation=True)["input_ids"]


@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")
def test_text_gives_the_tokenizers_ids_however_it_was_saved(opened, onnx_file, tokenizer):
    reader, table = reader_of(opened(onnx_file, tokenizer=Path("tiny"))), 'A good film{}"Bad films, a ""bad"" café"'
    Path("folder/more").mkdir(parents=True)
    Path("folder/more/10.txt").write_text(TEXTS[1], encoding="utf-8")
    saved = {
        "plain.txt": "\n".join(TEXTS).encode(),
        "notepad.TXT": "\r\n\r\n".join(TEXTS).encode("utf-16"),
        "marked.txt": "\r\n".join(TEXTS).encode("utf-8-sig"),
        "old.txt": "\n".join(TEXTS).encode("cp1252"),
        "one.csv": ("text\n" + table.format("\n")).encode(),
        "labelled.csv": ("Reviews\nlabel;Text\n1;" + table.format("\n0;")).encode(),
        "folder/more/2.txt": TEXTS[0].encode(),
    }
    for name, content in saved.items():
        Path(name).write_bytes(content)
        assert reader.read(Path(Path(name).parts[0])).arrays["input_ids"].tolist() == ids_of(tokenizer, TEXTS), name


def test_text_that_is_cut_short_or_is_none_is_named(opened, onnx_file, tokenizer):
    reader = reader_of(opened(onnx_file, tokenizer=Path("tiny")))
    Path("long.txt").write_text("good\n" + "film " * 30)
    with pytest.warns(AccelcWarning, match="1 of the 2 texts in long.txt are cut to the 12 tokens"):
        assert reader.read(Path("long.txt")).arrays["input_ids"].tolist() == ids_of(tokenizer, ["good", "film " * 30])
    for content, words in ((b" \n\n", "has no text"), (bytes(range(256)), "is not text")):
        Path("bad.txt").write_bytes(content)
        with pytest.raises(InputError, match=words):
            reader.read(Path("bad.txt"))
    Path("words.csv").write_text("id,review\n1,good\n")
    with pytest.raises(InputError, match="neither a column of text"):
        reader.read(Path("words.csv"))
    with pytest.raises(InputError, match=r"came without a tokenizer.\n.*--tokenizer"):
        reader_of(opened(shutil.copy(onnx_file, "alone.onnx"))).read(Path("long.txt"))
    with pytest.raises(InputError, match="--tokenizer is for a model that takes token ids"):
        opened(save_dense("dense.onnx"), tokenizer=Path("tiny"))


@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")
def test_a_transformers_model_is_checked_and_calibrated_on_text_with_its_own_tokenizer(opened, tokenizer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("tiny")
    Path("pairs.csv").write_text("question,context\ngood,a bad film\n")
    source = opened("hf:tiny", inputs=Path("pairs.csv"), shapes=("input_ids=1x12", "attention_mask=1x12"))
    (export,) = source.exports
    assert export.samples[0].inputs["input_ids"].tolist() == ids_of(tokenizer, ["good"], ["a bad film"])
    texts = [f"{first} {second}" for first in WORDS[5:9] for second in WORDS[5:9]]
    Path("many.txt").write_text("\n".join(texts))
    calibration = read_calibration(Path("many.txt"), export, source.info.preprocessing)
    batches = [row for part in vars(calibration).values() for batch in part for row in batch["input_ids"].tolist()]
    assert sorted(batches) == sorted(ids_of(tokenizer, texts))


def test_a_sentence_embedder_lowers_and_cuts_its_text_as_its_settings_say():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained("t")
    module = torch.nn.Identity()
    module.config = transformers.BertConfig(name_or_path="t")
    module.do_lower_case, module.max_seq_length = True, 4
    kept = load_tokenizer(cache_folder() / preprocessing(module)["tokenizer"])
    assert kept.encode("A GOOD film").tokens == ["[CLS]", "a", "good", "[SEP]"]


def test_an_artifact_carries_the_tokenizer_that_lay_near_its_model(onnx_file, tokenizer):
    folder = accelc.compile(onnx_file, target="cpu", engine="ort", budget=0).path
    shutil.rmtree("tiny"), shutil.rmtree(cache_folder() / "tokenizers")
    accelc.tune(folder, engine="ort", budget=0)
    Path("reviews.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    report = json.loads(in_process("run", folder, "--inputs", "reviews.txt", "-o", "out.npz", "--json").stdout)
    with np.load("out.npz") as outputs:
        assert (report["texts"], outputs["y"].tolist()) == (TEXTS, ids_of(tokenizer, TEXTS))
