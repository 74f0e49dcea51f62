"""Prebuilt data sets, with the shuffle stage and the `sharding_filter` already inside.

A published data set is downloaded and parsed into a record file when it is first read.

The data sets:
    text, media   the published text, image and audio data sets
    cc100         CC-100, which is streamed from its download
    digits        a small data set that ships with the package
    image_folder  a user's images, in one folder for each class
    hub           `load`, for any data set of the Hugging Face Hub, or a folder in its layout
    lerobot       robot episodes in LeRobot's format, from the Hub or a folder

How they are made:
    catalogue     each data set's URLs, checksums and layout, from catalogue.toml
    factory       makes a data set's function from its catalogue entry
    prebuilt      adds the shuffle and the `sharding_filter`
    published     the source stage, which runs the steps below
    download      downloads and verifies a file
    archives      reads the members of a zip or tar
    split         one split, and the input that its parser gets
    parsers       one parser for each file layout
    records       the cached file of parsed items
"""

from shardpipes.datasets.catalogue import class_names
from shardpipes.datasets.cc100 import CC100
from shardpipes.datasets.digits import Digits
from shardpipes.datasets.hub.load import load
from shardpipes.datasets.image_folder import ImageFolder
from shardpipes.datasets.lerobot.dataset import LeRobot
from shardpipes.datasets.media import (
    CIFAR10,
    CIFAR100,
    MNIST,
    FashionMNIST,
    LibriSpeech,
    SpeechCommands,
)
from shardpipes.datasets.text import (
    AG_NEWS,
    CNNDM,
    IMDB,
    IWSLT2016,
    IWSLT2017,
    MNLI,
    MRPC,
    QNLI,
    QQP,
    RTE,
    SST2,
    STSB,
    UDPOS,
    WNLI,
    AmazonReviewFull,
    AmazonReviewPolarity,
    CoLA,
    CoNLL2000Chunking,
    DBpedia,
    EnWik9,
    Multi30k,
    PennTreebank,
    SogouNews,
    SQuAD1,
    SQuAD2,
    WikiText2,
    WikiText103,
    YahooAnswers,
    YelpReviewFull,
    YelpReviewPolarity,
)

__all__ = [
    "AG_NEWS",
    "CC100",
    "CIFAR10",
    "CIFAR100",
    "CNNDM",
    "IMDB",
    "IWSLT2016",
    "IWSLT2017",
    "MNIST",
    "MNLI",
    "MRPC",
    "QNLI",
    "QQP",
    "RTE",
    "SST2",
    "STSB",
    "UDPOS",
    "WNLI",
    "AmazonReviewFull",
    "AmazonReviewPolarity",
    "CoLA",
    "CoNLL2000Chunking",
    "DBpedia",
    "Digits",
    "EnWik9",
    "FashionMNIST",
    "ImageFolder",
    "LeRobot",
    "LibriSpeech",
    "Multi30k",
    "PennTreebank",
    "SQuAD1",
    "SQuAD2",
    "SogouNews",
    "SpeechCommands",
    "WikiText2",
    "WikiText103",
    "YahooAnswers",
    "YelpReviewFull",
    "YelpReviewPolarity",
    "class_names",
    "load",
]
