"""What every factory promises, on archives built in the published layouts."""

import inspect
import multiprocessing
import pickle
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from dataset_archives import built, image_folder, iwslt, plain, publish, tgz
from torch.utils.data import DataLoader, default_collate

import shardpipes as sp
from helpers import flat, run, simulate, torchrun_command
from servers import http_server
from shardpipes.commands.datasets import markdown
from shardpipes.datasets import records
from shardpipes.datasets.catalogue import CATALOGUE

PROJECT = Path(__file__).parents[2]
BUILT = built()
NAMES = [*CATALOGUE, "ImageFolder"]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Gives a factory of a data set's first split, and its items. Files come from a mirror."""

    def prepare(name):
        if name == "ImageFolder":
            items = image_folder(tmp_path / "images")
            return lambda **options: sp.datasets.ImageFolder(tmp_path / "images", **options), items
        files, items = BUILT[name]
        publish(monkeypatch, tmp_path, name, files)
        split = next(iter(CATALOGUE[name].splits))
        chosen = {} if split == "all" else {"split": split}
        return lambda **options: getattr(sp.datasets, name)(**chosen, **options), items[split]

    with http_server(tmp_path) as prepare.server:
        monkeypatch.setenv("SHARDPIPES_MIRROR", prepare.server.url)
        yield prepare


def bag(items):
    return Counter(repr(plain(item)) for item in items)


def loaded(pipe, **options):
    return list(DataLoader(pipe, batch_size=None, collate_fn=plain, **options))


def test_the_catalogue_is_what_is_exported_and_documented():
    assert {*NAMES, "Digits", "LeRobot", "class_names", "load"} == set(sp.datasets.__all__)
    assert BUILT.keys() == CATALOGUE.keys()
    assert len(CATALOGUE) == 31 + 6
    assert markdown() in (PROJECT / "docs/reference/datasets.md").read_text()
    assert not any(
        "drive.google" in url for e in CATALOGUE.values() for f in e.files for url in f.urls
    )
    assert pickle.loads(pickle.dumps(sp.datasets.IMDB)) is sp.datasets.IMDB
    assert inspect.signature(sp.datasets.CoLA).parameters["split"].default == (
        "train",
        "dev",
        "test",
    )


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_split_gives_its_items(make, name):
    make(name)
    pipes = getattr(sp.datasets, name)()
    assert not make.server.requests
    splits = CATALOGUE[name].splits
    for split, pipe in zip(splits, [pipes] if "all" in splits else pipes, strict=True):
        assert plain(list(pipe)) == plain(BUILT[name][1][split])
        assert name == "CC100" or len(pipe) == len(BUILT[name][1][split])


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:shardpipes. the ranks are uneven")
@pytest.mark.parametrize("name", NAMES)
def test_every_factory_shuffles_then_shards(make, name):
    factory, items = make(name)
    in_order = plain(items)
    assert loaded(factory()) == in_order
    for shuffled in (loaded(factory(), shuffle=True), plain(list(factory(shuffle=True)))):
        assert shuffled != in_order
        assert sorted(map(repr, shuffled)) == sorted(map(repr, in_order))
    orders = [plain(list(factory(shuffle=True, seed=seed))) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]

    shares = simulate(factory(shuffle=True), ranks=2, workers=2)
    assert bag(shares[0] + shares[1]) == bag(items)
    assert min(map(len, shares)) >= len(items) // 2 - 1
    assert plain(list(factory(rank=1, world_size=3))) == in_order[1::3]
    assert plain(list(factory(rank=1, world_size=3).unsharded())) == in_order

    with pytest.raises(sp.PipeOrderError, match="shuffle=True"):
        factory().map(str).shuffle()
    with pytest.raises(sp.PipeOrderError, match="prebuilt"):
        factory().sharding_filter()
    sp.testing.assert_resumable(lambda: factory(shuffle=True))


def test_every_factory_under_spawn(make):
    cases = [make(name) for name in NAMES]
    pipes = [factory(shuffle=True) for factory, _ in cases]
    for pipe in pipes:
        assert next(iter(pipe)) is not None
        pipe.set_epoch(0)
        assert len(pickle.dumps(pipe)) < 10_000
    loader = DataLoader(
        torch.utils.data.ChainDataset(pipes),
        batch_size=None,
        collate_fn=plain,
        num_workers=2,
        multiprocessing_context=multiprocessing.get_context("spawn"),
    )
    assert Counter(map(repr, loader)) == bag(item for _, items in cases for item in items)


def test_label_sorted_reviews_mix_fully(tmp_path, monkeypatch):
    reviews = {
        f"aclImdb/train/{kind}/{n}_1.txt": "" for kind in ("neg", "pos") for n in range(3000)
    }
    publish(monkeypatch, tmp_path / "datasets", "IMDB", {"aclImdb_v1.tar.gz": tgz(reviews)})
    pipe = sp.datasets.IMDB(tmp_path, "train", shuffle=True)
    assert "shuffle algorithm: naive" in pipe.explain()
    for labels, _ in pipe.batch(500).collate():
        assert 200 < (labels == 1).sum() < 300


@pytest.mark.parametrize(
    ("name", "module", "decoder"),
    [
        ("SpeechCommands", records, "decode_audio"),
        ("LibriSpeech", records, "decode_audio"),
        ("ImageFolder", sp.datasets.image_folder, "decode_image"),
    ],
)
def test_a_rank_decodes_only_its_share(make, monkeypatch, name, module, decoder):
    calls, decode = [], getattr(module, decoder)
    monkeypatch.setattr(module, decoder, lambda *given: calls.append(1) or decode(*given))
    assert len(list(make(name)[0](shuffle=True, rank=1, world_size=4))) == len(calls) == 3


@pytest.mark.parametrize("name", ["MNIST", "CIFAR100"])
def test_gathered_batches_equal_collated_rows_and_are_copies(make, name):
    factory, items = make(name)
    pipe = factory().batch(5)
    assert plain(list(pipe.collate())) == plain([default_collate(rows) for rows in pipe])
    for image, _ in [*factory(), *pipe.collate()]:
        image.zero_()
    assert plain(list(factory())) == plain(items)


def test_a_state_fits_only_its_own_split(make):
    make("AG_NEWS")
    train, test = (sp.DataLoader(pipe, batch_size=2) for pipe in sp.datasets.AG_NEWS())
    next(iter(train))
    with pytest.raises(sp.StateError, match="AG_NEWS"):
        test.load_state_dict(train.state_dict())


def test_splits_languages_and_evaluation_sets(make, tmp_path, monkeypatch):
    for name in ("Multi30k", "IWSLT2016"):
        make(name)
    test, train = sp.datasets.Multi30k(None, ("test", "train"), ("en", "de"))
    assert next(iter(test)) == ("test en 0 ", "test de 0 ")
    assert next(iter(train)) == ("train en 0 ", "train de 0 ")
    assert next(iter(sp.datasets.IWSLT2016(split="valid", valid_set="tst2010")))[0][:7] == "tst2010"
    inner = "2017-01-trnmted/texts/DeEnItNlRo/DeEnItNlRo/DeEnItNlRo-DeEnItNlRo.tgz"
    files, items = iwslt(17, "2017-01-trnmted.tgz", inner, ("dev2010", "tst2010"))
    publish(monkeypatch, tmp_path, "IWSLT2017", files)
    assert list(sp.datasets.IWSLT2017(split="test")) == items["test"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("AG_NEWS", {"split": "valid"}, "'train', 'test', not 'valid'"),
        ("AG_NEWS", {"split": ()}, "split"),
        ("AG_NEWS", {"root": "train"}, r"AG_NEWS\(split='train'\)"),
        ("AG_NEWS", {"root": "s3://bucket"}, "SHARDPIPES_MIRROR"),
        ("MNIST", {"download": True}, "download"),
        ("CC100", {"language_code": "../x"}, "language_code"),
        ("Multi30k", {"language_pair": ("de", "fr")}, "'fr'"),
        ("Multi30k", {"language_pair": "de"}, "two languages"),
        ("IWSLT2016", {"language_pair": ("de", "fr")}, "include 'en'"),
        ("IWSLT2016", {"language_pair": ("cs", "en")}, "test_set.*tst2014"),
        ("IWSLT2017", {"language_pair": ("de", "de")}, "two languages"),
    ],
)
def test_bad_arguments_fail_at_the_call(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(sp.datasets, name)(**arguments)


def test_image_folder_faults(tmp_path):
    with pytest.raises(sp.DataError, match="no local folder"):
        sp.datasets.ImageFolder(tmp_path / "missing")
    image_folder(tmp_path)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / "cat/._00.PNG").write_text("litter")
    assert len(sp.datasets.ImageFolder(tmp_path)) == 12
    with pytest.raises(sp.DataError, match="no class folders"):
        sp.datasets.ImageFolder(tmp_path / "cat-fish")
    with pytest.raises(sp.DataError, match=r"4 images .* no class folder.*classes="):
        sp.datasets.ImageFolder(tmp_path / "cat")
    (tmp_path / "dog").mkdir()
    with pytest.raises(sp.DataError, match="dog has no images"):
        sp.datasets.ImageFolder(tmp_path)
    (tmp_path / "dog/cut.png").write_bytes((tmp_path / "cat/00.PNG").read_bytes()[:50])
    with pytest.raises(sp.DataError, match=r"dog/cut\.png"):
        list(sp.datasets.ImageFolder(tmp_path))


def test_image_folder_has_classes_and_targets_to_sample_by(tmp_path):
    image_folder(tmp_path)
    folder = sp.datasets.ImageFolder(tmp_path, rank=1, world_size=2)
    assert folder.classes == sorted(one.name for one in tmp_path.iterdir() if one.is_dir())
    assert folder.targets == [label for _, label in folder.unsharded()]
    for loader in (sp.DataLoader, DataLoader):
        only_first = folder.sample([label == 0 for label in folder.targets], 8)
        batches = loader(only_first.map(lambda item: item[1]), 2, shuffle=True)
        assert [batch.tolist() for batch in batches] == [[0, 0], [0, 0]]
    assert sp.DataLoader(folder).dataset.classes == folder.classes
    assert pickle.loads(pickle.dumps(folder)).targets == folder.targets


def test_image_folder_skips_bad_images_and_decodes_only_its_share(tmp_path, monkeypatch):
    image_folder(tmp_path)
    good = plain(list(sp.datasets.ImageFolder(tmp_path)))
    (tmp_path / "cat/bad.jpg").write_bytes(b"\xff\xd8\xff")
    module, calls = sp.datasets.image_folder, []
    decode = module.decode_image
    monkeypatch.setattr(module, "decode_image", lambda *given: calls.append(1) or decode(*given))
    folder = sp.datasets.ImageFolder(tmp_path, on_error="skip", shuffle=True)
    with pytest.warns(sp.ShardpipesWarning, match=r"skipped.*cat/bad\.jpg"):
        assert sorted(plain(flat(simulate(folder, 2, 2)))) == sorted(good)
    assert len(calls) == len(folder.targets) == 13
    with pytest.warns(sp.ShardpipesWarning, match="skipped"):
        sp.testing.assert_resumable(lambda: folder.sample([1] * 13, 40).header(40).map(len))
    with pytest.raises(ValueError, match="remainder='pad' can't give the ranks equally"):
        sp.datasets.ImageFolder(tmp_path, on_error="skip", remainder="pad")


def test_the_example_learns_under_torchrun(tmp_path):
    command = torchrun_command(2, __file__, "--root", tmp_path, "--batch-size", 16)
    printed = run(command, env={"PYTHONPATH": str(PROJECT / "tests")})
    assert "ranks agree: True" in printed
    assert "epoch 2: trained on 801, 41 of 41 test samples right" in printed


if __name__ == "__main__":
    # A rank of the test above: the example, on news whose label shows in one word.
    import os
    import sys

    def news(count):
        return "".join(
            f'{n * 4 // count + 1},"topic{n * 4 // count}","w{n % 7}"\n' for n in range(count)
        )

    mirror = Path(sys.argv[2], f"mirror{os.environ['RANK']}")
    publish(pytest.MonkeyPatch(), mirror, "AG_NEWS", {"train.csv": news(801), "test.csv": news(41)})
    os.environ["SHARDPIPES_MIRROR"] = str(mirror)
    runpy.run_path(str(PROJECT / "docs/examples/text_classification.py"), run_name="__main__")
