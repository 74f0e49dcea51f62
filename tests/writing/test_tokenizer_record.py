"""Token shards that are written from `tokenize` record their tokenizer."""

import shutil
from pathlib import Path

import pytest

import shardpipes as sp
from tokenizer_helpers import characters, ids_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = sp.source(["one", "", "three"])
ONE, OTHER = characters(), characters("<eos>", "<new>")


def tokens_in(paths):
    return [int(window[0]) for window in sp.read_tokens(paths, 1)]


def test_the_record_is_written_and_read_as_it_was_pinned(tmp_path):
    [path] = sp.write(TEXTS.tokenize(ONE), tmp_path / "{}.bin")
    pinned = FIXTURES / "tokenizer_record_1/0.bin"
    assert Path(path).read_bytes() == pinned.read_bytes()
    assert tokens_in(pinned) == [id for text in TEXTS for id in ids_of(text)]
    header = pinned.read_bytes()[:64]
    assert header[8:16] == b"\1\0\0\0<u2\0"  # Earlier releases can read a shard of version 1.
    assert header[40:48].hex() in repr(TEXTS.tokenize(ONE))
    assert header[36:40] + header[48:] == bytes([1, 0, 0, 0, 129, 0, 0, 0, 128, *[0] * 11])


def test_the_dtype_follows_from_the_vocabulary_unless_it_is_given(tmp_path):
    large = characters()
    large.model = type(large.model)({"a": 70_000, "<eos>": 128}, [])
    assert tokens_in(sp.write(sp.source(["a"]).tokenize(large), tmp_path / "a{}.bin"))[0] == 70_000
    [path] = sp.write(TEXTS.tokenize(ONE), tmp_path / "b{}.bin", dtype="uint8")
    assert Path(path).read_bytes()[12:15] == b"|u1"


def test_a_folder_of_two_tokenizers_is_refused_also_after_a_copy(tmp_path):
    sp.write(TEXTS.tokenize(ONE), tmp_path / "all/a{}.bin", num_workers=2)
    other = TEXTS.tokenize(OTHER).map(lambda row: row["input_ids"])
    sp.write(other, tmp_path / "other/{}.bin")
    sp.write(sp.read_tokens(tmp_path / "other", 2), tmp_path / "all/b{}.bin")
    with pytest.raises(sp.DataError, match=r"a0.bin was .*\(129 tokens.*b0.bin with .*\(130 tok"):
        sp.read_tokens(tmp_path / "all", 2)


def test_released_shards_are_read_beside_those_with_a_record(tmp_path):
    old = sorted((FIXTURES / "tokens_format_1").iterdir())
    new = sp.write(TEXTS.tokenize(ONE), tmp_path / "{}.bin")
    assert tokens_in([*old, *new]) == tokens_in(old) + tokens_in(new)


def test_a_job_never_writes_two_tokenizers(tmp_path):
    with pytest.raises(ValueError, match="several tokenizers"):
        sp.write(TEXTS.tokenize(ONE).concat(TEXTS.tokenize(OTHER)), tmp_path / "{}.bin")
    paths = sp.write(TEXTS.tokenize(ONE), tmp_path / "{}.bin")
    assert sp.write(TEXTS.tokenize(characters()), tmp_path / "{}.bin") == paths
    with pytest.raises(ValueError, match="tokenizer"):
        sp.write(TEXTS.tokenize(OTHER), tmp_path / "{}.bin", allow_changes=True)


def test_other_formats_take_the_rows_as_they_are(tmp_path):
    sp.write(TEXTS.tokenize(ONE), tmp_path / "{}.jsonl")
    assert list(sp.read_jsonl(tmp_path)) == list(TEXTS.tokenize(ONE))


def test_a_later_record_is_refused(tmp_path):
    path = Path(shutil.copy(FIXTURES / "tokenizer_record_1/0.bin", tmp_path))
    path.write_bytes((data := path.read_bytes())[:36] + b"\2" + data[37:])
    with pytest.raises(sp.DataError, match="tokenizer record 2; upgrade"):
        sp.read_tokens(path, 2)
