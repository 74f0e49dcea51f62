"""torchtext's data sets, under its names and with its arguments."""

from collections.abc import Sequence
from typing import Any, Unpack

from shardpipes import checks
from shardpipes.datasets.catalogue import CATALOGUE
from shardpipes.datasets.download import Root
from shardpipes.datasets.factory import Factory, factory, pipes
from shardpipes.datasets.prebuilt import Options
from shardpipes.pipe import Pipe

Labelled = tuple[int, str]
LabelledPair = tuple[int, str, str]
Question = tuple[str, str, list[str], list[int]]

AG_NEWS: Factory[Labelled] = factory("AG_NEWS")
AmazonReviewFull: Factory[Labelled] = factory("AmazonReviewFull")
AmazonReviewPolarity: Factory[Labelled] = factory("AmazonReviewPolarity")
DBpedia: Factory[Labelled] = factory("DBpedia")
SogouNews: Factory[Labelled] = factory("SogouNews")
YahooAnswers: Factory[Labelled] = factory("YahooAnswers")
YelpReviewFull: Factory[Labelled] = factory("YelpReviewFull")
YelpReviewPolarity: Factory[Labelled] = factory("YelpReviewPolarity")
IMDB: Factory[Labelled] = factory("IMDB")
CoLA: Factory[tuple[str, int, str]] = factory("CoLA")
MRPC: Factory[LabelledPair] = factory("MRPC")
MNLI: Factory[LabelledPair] = factory("MNLI")
STSB: Factory[tuple[int, float, str, str]] = factory("STSB")
SST2: Factory[tuple[Any, ...]] = factory("SST2")
QNLI: Factory[tuple[Any, ...]] = factory("QNLI")
RTE: Factory[tuple[Any, ...]] = factory("RTE")
WNLI: Factory[tuple[Any, ...]] = factory("WNLI")
PennTreebank: Factory[str] = factory("PennTreebank")
WikiText2: Factory[str] = factory("WikiText2")
WikiText103: Factory[str] = factory("WikiText103")
CoNLL2000Chunking: Factory[list[list[str]]] = factory("CoNLL2000Chunking")
UDPOS: Factory[list[list[str]]] = factory("UDPOS")
SQuAD1: Factory[Question] = factory("SQuAD1")
SQuAD2: Factory[Question] = factory("SQuAD2")
CNNDM: Factory[tuple[str, str]] = factory("CNNDM")

_SPLITS = ("train", "valid", "test")
_TED_SETS = ("dev2010", "tst2010", "tst2011", "tst2012", "tst2013", "tst2014")


def QQP(root: Root = None, **options: Unpack[Options]) -> Pipe[LabelledPair]:
    """Quora's question pairs, as (1 if they are duplicates else 0, question, question).

    Args:
        root: Downloads go to `<root>/datasets/`. By default they go to the cache.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> pairs = sp.datasets.QQP(shuffle=True)
    """
    pipe: Pipe[LabelledPair] = pipes("QQP", root, "all", options)
    return pipe


def EnWik9(root: Root = None, **options: Unpack[Options]) -> Pipe[str]:
    """The lines of the first 10^9 bytes of an English Wikipedia dump.

    Args:
        root: Downloads go to `<root>/datasets/`. By default they go to the cache.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> lines = sp.datasets.EnWik9()
    """
    pipe: Pipe[str] = pipes("EnWik9", root, "all", options)
    return pipe


def Multi30k(
    root: Root = None,
    split: str | tuple[str, ...] = _SPLITS,
    language_pair: Sequence[str] = ("de", "en"),
    **options: Unpack[Options],
) -> Any:
    """Image captions in German and English, as (source, target).

    Args:
        root: Downloads go to `<root>/datasets/`. By default they go to the cache.
        split: A name gives a pipe, and a tuple of names a tuple of pipes.
        language_pair: The source language and the target language.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> train = sp.datasets.Multi30k(split="train", language_pair=("en", "de"))
    """
    return pipes("Multi30k", root, split, options, _pair("Multi30k", language_pair))


def IWSLT2016(
    root: Root = None,
    split: str | tuple[str, ...] = _SPLITS,
    language_pair: Sequence[str] = ("de", "en"),
    valid_set: str = "tst2013",
    test_set: str = "tst2014",
    **options: Unpack[Options],
) -> Any:
    """TED talks between English and ar, cs, de or fr, as (source, target).

    No public source is known, so put `2016-01.tgz` in `<root>/datasets/IWSLT2016/`.

    Args:
        root: Downloads go to `<root>/datasets/`. By default they go to the cache.
        split: A name gives a pipe, and a tuple of names a tuple of pipes.
        language_pair: The source language and the target language.
        valid_set: The evaluation set that is the split "valid": "dev2010", or "tst2010" to
            "tst2014".
        test_set: The evaluation set that is the split "test".
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> train, valid, test = sp.datasets.IWSLT2016(language_pair=("fr", "en"))
    """
    pair = _pair("IWSLT2016", language_pair)
    if "en" not in pair:
        raise ValueError(f"IWSLT2016's language_pair must include 'en', but is {pair}")
    sets = {"valid": valid_set, "test": test_set}
    for name, set_name in sets.items():
        # Czech has no tst2014, which matters only if that split is asked for.
        lacking = "cs" in pair and name in (split if isinstance(split, tuple | list) else [split])
        checks.choice(f"{name}_set for {pair}", set_name, _TED_SETS[:-1] if lacking else _TED_SETS)
    return pipes("IWSLT2016", root, split, options, pair, sets)


def IWSLT2017(
    root: Root = None,
    split: str | tuple[str, ...] = _SPLITS,
    language_pair: Sequence[str] = ("de", "en"),
    **options: Unpack[Options],
) -> Any:
    """TED talks between any two of de, en, it, nl and ro, as (source, target).

    Args:
        root: Downloads go to `<root>/datasets/`. By default they go to the cache.
        split: A name gives a pipe, and a tuple of names a tuple of pipes.
        language_pair: The source language and the target language.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> train = sp.datasets.IWSLT2017(split="train", language_pair=("it", "nl"))
    """
    sets = {"valid": "dev2010", "test": "tst2010"}
    return pipes("IWSLT2017", root, split, options, _pair("IWSLT2017", language_pair), sets)


def _pair(name: str, pair: Sequence[str]) -> tuple[str, ...]:
    """Validate the `language_pair` of the data set `name`."""
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"language_pair must be two languages, as ('de', 'en'), not {pair!r}")
    known = CATALOGUE[name].languages
    return tuple(checks.choice(f"a language of {name}", language, known) for language in pair)
