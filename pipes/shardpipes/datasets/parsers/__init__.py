"""One parser for each file layout. A parser turns a `ParserInput` into the items of a split.

images       MNIST's IDX files and CIFAR's binary batches
prose        plain lines, CoNLL, IMDB, SQuAD and CNN/Daily Mail
speech       Speech Commands and LibriSpeech
tables       comma- and tab-separated files
translation  Multi30k and IWSLT
"""
