"""`ImageFolder`'s labels across splits, and its options for decoding."""

import pickle
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import shardpipes as sp
from helpers import flat, simulate
from shardpipes.datasets import ImageFolder

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8))


def splits(root, **classes):
    for split, names in classes.items():
        for name in names:
            (root / split / name).mkdir(parents=True)
            (root / split / name / "0.pgm").write_bytes(b"P5 1 1 255 " + name.encode())


@pytest.mark.parametrize(
    ("full", "partial"),
    [
        ("train", "val"),
        ("train", "val_small"),
        ("Training", "Testing"),
        ("seg_train", "seg_test"),
        ("val2017", "test2017"),
    ],
)
def test_a_split_that_lacks_a_class_needs_the_others_labels(tmp_path, full, partial):
    splits(tmp_path, **{full: "abc", partial: "ac"})
    with pytest.raises(sp.DataError, match=rf"(?s)class 'b'.*classes=ImageFolder\(.*{full}'\)"):
        ImageFolder(tmp_path / partial)
    folder = ImageFolder(tmp_path / partial, classes=ImageFolder(tmp_path / full).classes)
    assert (folder.classes, folder.targets) == (["a", "b", "c"], [0, 2])
    assert [(chr(image[0]), label) for image, label in folder] == [("a", 0), ("c", 2)]


@pytest.mark.parametrize("val", ["abcd", "abe"])
def test_the_training_split_sets_the_labels(tmp_path, val):
    splits(tmp_path, train="abd", val=val)
    assert ImageFolder(tmp_path / "train").targets == [0, 1, 2]
    with pytest.raises(sp.DataError, match="other labels"):
        ImageFolder(tmp_path / "val")


@pytest.mark.parametrize(
    "folders",
    [
        {"train": "abc", "val": "ab"},
        {"train": "abc", "val": "xy"},
        {"train": "abc", "interval": "ac"},
        {"cats_train": "abc", "dogs_val": "ac"},
        {"train_cats": "abc", "val_dogs": "ac"},
        {"train_small": "ac", "train": "abc", "val": "abc"},
        {"photos": "abc", "val": "ac"},
    ],
)
def test_folders_whose_labels_cannot_be_confused_are_read(tmp_path, folders):
    splits(tmp_path, **folders)
    for name, classes in folders.items():
        assert ImageFolder(tmp_path / name).classes == list(classes)


@pytest.mark.parametrize(
    "names", ["test train", "Train Val extra", "test1 train", "seg_pred seg_test seg_train"]
)
def test_splits_do_not_become_classes_unasked(tmp_path, names):
    splits(tmp_path, **dict.fromkeys(classes := names.split(), "a"))
    with pytest.raises(sp.DataError, match=r"holds the splits.*classes="):
        ImageFolder(tmp_path)
    assert len(ImageFolder(tmp_path, classes=classes)) == len(classes)


@pytest.mark.parametrize(
    "names", ["bus train", "test_tube train_station", "test1 test2", "a b c test train"]
)
def test_classes_may_have_the_words_for_splits(tmp_path, names):
    splits(tmp_path, **dict.fromkeys(names.split(), "a"))
    assert ImageFolder(tmp_path).classes == names.split()


def test_a_preview_beside_the_classes_is_no_sample(tmp_path):
    splits(tmp_path, all="ab")
    NOISE.save(tmp_path / "all/cover.png")
    NOISE.save(tmp_path / "all/demo.gif")
    assert ImageFolder(tmp_path / "all").targets == [0, 1]


def test_an_image_of_another_format_is_not_lost_in_silence(tmp_path):
    splits(tmp_path, all="ab")
    (tmp_path / "all/a/0.json").touch()
    (tmp_path / "all/b/IMG_1.HEIC").touch()
    with pytest.raises(sp.DataError, match=r"IMG_1\.HEIC has a suffix.*on_error='skip'"):
        ImageFolder(tmp_path / "all")
    with pytest.warns(sp.ShardpipesWarning, match=r"skipped.*IMG_1\.HEIC"):
        assert ImageFolder(tmp_path / "all", on_error="skip").targets == [0, 1]
    NOISE.save(tmp_path / "all/b/IMG_1.jpg")
    assert ImageFolder(tmp_path / "all").targets == [0, 1, 1]


def test_classes_fix_the_labels_in_any_order(tmp_path):
    splits(tmp_path, all="ab")
    (tmp_path / "all/empty").mkdir()
    NOISE.save(tmp_path / "all/cover.png")
    folder = ImageFolder(tmp_path / "all", classes=("b", "empty", "a"))
    assert [(chr(image[0]), label) for image, label in folder] == [("b", 0), ("a", 2)]
    for classes, error, message in [
        (["a"], sp.DataError, "b has images, but classes= does not name it"),
        (["a", "b", "a"], ValueError, "'a' more than once"),
        *((wrong, TypeError, "a list") for wrong in ("ab", {"a", "b"}, {"a": 1, "b": 0}, [0], 2)),
    ]:
        with pytest.raises(error, match=message):
            ImageFolder(tmp_path / "all", classes=classes)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "a").mkdir()
    exif = Image.Exif()
    exif[0x112] = 6
    for number in range(8):
        NOISE.save(tmp_path / f"a/{number}.jpg", exif=exif)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (3, 60, 40)),
        ({"exif": False}, (3, 40, 60)),
        ({"image_mode": "raw"}, (3, 40, 60)),
        ({"image_mode": "L", "image_size": (8, 6), "crop": "center"}, (1, 8, 6)),
    ],
)
def test_images_are_decoded_as_decode_does(photos, options, shape):
    [row] = sp.source([{"x": "a/0.jpg"}]).decode(image="x", root=photos, **options)
    assert row["x"].shape == shape
    assert torch.equal(ImageFolder(photos, **options)[0][0], row["x"])


def checksum(item):
    return zlib.crc32(item[0].numpy().tobytes())


def test_random_crops_go_by_the_image_and_the_epoch(photos):
    def folder(**options):
        return ImageFolder(photos, image_size=16, crop="random", shuffle=True, **options)

    pipe = folder().map(checksum)
    first, second = (Counter(flat(simulate(pipe, epoch=epoch))) for epoch in (0, 1))
    assert (len(first + second), len(pipe), folder().targets) == (16, 8, [0] * 8)
    assert Counter(flat(simulate(pickle.loads(pickle.dumps(pipe)), 3, 2))) == first
    assert Counter(sp.DataLoader(pipe, None, num_workers=2)) == first
    assert len(set(folder().sample([1] + [0] * 7, 5).map(checksum))) == 5
    sp.testing.assert_resumable(lambda: folder().map(checksum))
    assert "decode(crop='random')" in pipe.explain()
    assert sp.audit(pipe, world_size=2, num_workers=1).ok
    (photos / "a/bad.jpg").write_bytes(b"?")
    with pytest.warns(sp.ShardpipesWarning, match=r"skipped.*bad\.jpg"):
        assert len(list(folder(on_error="skip"))) == 8


def test_held_out_images_stay_held_out_when_others_are_added(tmp_path):
    def held_out(**options):
        folder = ImageFolder(tmp_path, image_mode="L", **options)
        subsets = folder.random_split({"train": 0.5, "test": 0.5}, seed=0, key="record")
        return {chr(image[0]) for image, _ in subsets[1]}

    splits(tmp_path, b="cdefghijklmn")
    before = held_out()
    assert 0 < len(before) < 12
    splits(tmp_path, a="ABC")
    assert held_out(image_size=1, crop="random") - {*"ABC"} == before
    with pytest.raises(ValueError, match="needs a key="):
        ImageFolder(tmp_path).random_split({"train": 0.5, "test": 0.5}, seed=0)
