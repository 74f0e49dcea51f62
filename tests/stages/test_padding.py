"""`pack`, `sp.pad_collate` and `columns` pad by one rule, and pad no channels."""

import io

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from PIL import Image

import shardpipes as sp


def packed(rows, pad):
    arrays = list(sp.source(rows).pack(2, split=False, pad=pad))
    return {name: np.stack([row[name] for row in arrays]) for name in arrays[0]}


def columns(batch, pad, **options):
    return next(iter(sp.source([batch]).columns(pad=pad, **options)))


WAYS = {
    "pack": packed,
    "pad_collate": sp.pad_collate,
    "columns": columns,
    "arrow": lambda rows, pad: columns(pa.Table.from_pylist(rows), pad),
}


def paddings(way, fields, pad):
    """What each field is padded with, where `fields` has one of its values."""
    rows = [{name: [value] * size for name, value in fields.items()} for size in (2, 1)]
    return {name: column[1, 1].item() for name, column in WAYS[way](rows, pad).items()}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("fields", "pad", "wanted"),
    [
        ({"input_ids": 5, "labels": 5, "attention_mask": 1}, 0, [0, -100, 0]),
        ({"input_ids": 5, "labels": 5, "loss_mask": True, "weight": 1}, 256, [256, -100, 0, 0]),
        ({"score": 0.5, "input_ids": 5, "token_type_ids": 1}, 256, [0, 256, 0]),
        ({"text": 5, "score": 0.5}, 256, [256, 0]),
        ({"src": 5, "tgt": 6, "trg": 6}, 1, [1, 1, 1]),
        ({"input_ids": 5, "special_tokens_mask": 0}, 9, [9, 1]),
        ({"ids": 5, "score": 0.5, "tags": 2}, -1, [-1, -1, -1]),
        ({"frames": 0.5}, 1, [1]),
        ({"input_ids": 5, "labels": 5, "mask": 1}, {"input_ids": 7}, [7, -100, 0]),
        ({"labels": 5, "mask": 0}, {"labels": 7, "mask": 1}, [7, 1]),
        ({"labels": np.uint16(5)}, 0, [-100]),
    ],
)
def test_each_field_gets_the_same_padding_everywhere(way, fields, pad, wanted):
    assert paddings(way, fields, pad) == dict(zip(fields, wanted, strict=True))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("pad", "message"),
    [
        (256, r"=\{'input_ids': 256, 'tags': 0\}.*=\{'input_ids': 256, 'tags': 256\}"),
        ({"input_ids": 256}, "no value for the field 'tags'"),
        ({"ids": 256}, r"names \['ids'\]"),
        (0.5, "=0.5 does not fit"),
    ],
)
def test_padding_that_may_be_wrong_is_refused(way, pad, message):
    with pytest.raises(sp.DataError, match=message):
        paddings(way, {"input_ids": 5, "tags": 2}, pad)


@pytest.mark.parametrize("collate", [sp.pad_collate, columns])
def test_fields_that_need_no_padding_have_no_say(collate):
    rows = [{"text": [5] * n, "target": n, "tokens": ["a"] * n, "box": [1, 2]} for n in (2, 1)]
    assert collate(rows, 9)["text"].tolist() == [[5, 5], [5, 9]]


@pytest.mark.parametrize("collate", [sp.pad_collate, columns])
def test_nested_fields_go_by_their_own_names(collate):
    rows = [{"a": {"ids": [5] * n, "labels": torch.ones(n).byte()}} for n in (2, 1)]
    for pad in (9, {"a": 9}, {"a": {"ids": 9}}):
        assert [one[1].tolist() for one in collate(rows, pad)["a"].values()] == [[5, 9], [1, -100]]


def test_a_tuples_fields_are_named_by_their_index():
    rows = [([5, 5], [6, 6]), ([5], [6])]
    assert [one[1, 1] for one in sp.pad_collate(rows, 1)] == [1, 1]
    assert [one[1, 1] for one in sp.pad_collate(rows, {0: 1, 1: -100})] == [1, -100]


def test_another_librarys_arrays_are_padded():
    rows = [memoryview(b"ab"), memoryview(b"c")]
    assert sp.pad_collate(rows).tolist() == [[97, 98], [99, 0]]


def test_complex_spectrograms_are_padded():
    rows = [torch.full((1, n), 1j) for n in (2, 1)]
    assert sp.pad_collate(rows).tolist() == [[[1j, 1j]], [[1j, 0]]]


def test_lengths_come_on_request():
    rows = [{"ids": [5] * n, "pair": [1, 2], "s": {"x": [[1]] * n}, "n": n} for n in (2, 0)]
    batches = (rows, pa.Table.from_pylist(rows))
    for batch in (
        sp.pad_collate(rows, lengths=True),
        *(columns(b, 0, lengths=True) for b in batches),
    ):
        assert list(batch) == ["ids", "ids_length", "pair", "pair_length", "s", "n"]
        assert batch["ids_length"].tolist() == batch["s"]["x_length"].tolist() == [2, 0]
        assert batch["pair_length"].tolist() == [2, 2]
    nulls = columns([{"c": [1]}, {"c": None}], 0, fill_null=0, lengths=True)
    assert nulls["c_length"].tolist() == [1, 0]
    [gathered] = sp.from_arrays(x=np.ones((2, 3))).batch(2).columns(lengths=True)
    assert gathered["x_length"].tolist() == [3, 3]
    for collate in (sp.pad_collate, columns):
        with pytest.raises(sp.DataError, match="would replace the field 'x_length'"):
            collate([{"x": [1], "x_length": 1}], 0, lengths=True)


def test_lengths_outside_a_dict_come_in_a_pair():
    padded, lengths = sp.pad_collate([[1, 2], [3]], lengths=True)
    assert (padded.shape, lengths.tolist()) == ((2, 2), [2, 1])
    for frames in ([5, 3], [5]):
        (_, lengths), _ = sp.pad_collate([(torch.ones(2, n), 8000) for n in frames], lengths=True)
        assert lengths.tolist() == frames
    with pytest.raises(sp.DataError, match="movedim"):
        sp.pad_collate([torch.ones(80, 5), torch.ones(80, 3)], lengths=True)


def photo(mode):
    Image.new(mode, (4, 4), "white").save(file := io.BytesIO(), "PNG")
    return {"png": file.getvalue()}


def clip(channels, rate=8000, frames=50):
    soundfile.write(file := io.BytesIO(), np.zeros((frames, channels)), rate, format="WAV")
    return {"wav": file.getvalue()}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([photo("L"), photo("RGB")], '1 and 3 channels.*image_mode="RGB"'),
        ([photo("RGBA"), photo("RGB")], "3 and 4 channels.*image_mode="),
        ([clip(1), clip(2)], r"1 and 2 channels.*decode\(.*mono=True.*mean\(0"),
        ([clip(2), clip(1, frames=70)], "1 and 2 channels"),
        ([clip(1, 16_000), clip(1)], r"sample rates \[8000, 16000\].*decode\(sample_rate=8000"),
    ],
)
def test_decoded_media_that_differ_are_refused(rows, message):
    with pytest.raises(sp.DataError, match=message):
        list(sp.source(rows).decode().batch(2).collate(sp.pad_collate))


@pytest.mark.parametrize(
    "rows",
    [
        [{"x": torch.ones(n, 8, 8)} for n in (1, 3)],
        [{"x": torch.ones(n, 16_000)} for n in (1, 2)],
        [{"x": np.ones((n, 16_000), np.int16)} for n in (1, 2)],
        [{"audio": np.ones((n, 9))} for n in (1, 2)],
    ],
)
@pytest.mark.parametrize("collate", [sp.pad_collate, columns])
def test_channels_are_not_padded_after_a_map_either(rows, collate):
    with pytest.raises(sp.DataError, match=r"channels.*list\(tensor\)"):
        collate(rows, 0)
    [padded] = collate([{key: list(one) for key, one in row.items()} for row in rows], 0).values()
    assert not padded[0, 1].any()


def test_waveforms_of_frames_by_channels_are_recognised():
    with pytest.raises(sp.DataError, match=r"1 and 2 channels.*mean\(1"):
        sp.pad_collate([np.ones((16_000, n)) for n in (1, 2)])
    with pytest.raises(sp.DataError, match="sample rates"):
        sp.pad_collate([(np.ones((50, 2)), rate) for rate in (8000, 16_000)])
    (_, lengths), _ = sp.pad_collate([(np.ones((n, 2)), 8000) for n in (50, 5)], lengths=True)
    assert lengths.tolist() == [50, 5]


def test_masks_without_a_name_are_no_images():
    rows = [torch.eye(8, dtype=torch.uint8).repeat(n, 1, 1) for n in (1, 3)]
    assert sp.pad_collate(rows).sum((2, 3)).tolist() == [[8, 0, 0], [8, 8, 8]]


def test_rates_in_a_dict_must_agree_too():
    rows = [{"array": np.ones(5), "sampling_rate": rate} for rate in (8000, 44_100)]
    with pytest.raises(sp.DataError, match="sample rates"):
        sp.pad_collate(rows)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("boxes", (4,), torch.float32),
        ("keypoints", (17, 3), torch.float32),
        ("features", (768,), torch.float32),
        ("features", (196, 64), torch.float32),
        ("hidden_states", (8192,), torch.float32),
        ("clip", (512,), torch.float32),
        ("masks", (16, 16), torch.uint8),
        ("frames", (3, 16, 16), torch.uint8),
    ],
)
@pytest.mark.parametrize("counts", [(1, 2), (1, 3), (4, 3)])
def test_boxes_and_the_like_still_pad(name, shape, dtype, counts):
    rows = [({name: torch.ones(n, *shape, dtype=dtype)}, n) for n in counts]
    assert sp.pad_collate(rows)[0][name].shape == (2, max(counts), *shape)


@pytest.mark.parametrize("nothing", [[], np.array([]), torch.empty(0, 4)])
def test_a_row_may_have_no_boxes(nothing):
    padded = sp.pad_collate([nothing, torch.ones(1, 4)])
    assert (padded.tolist(), padded.dtype) == ([[[0] * 4], [[1] * 4]], torch.float32)
