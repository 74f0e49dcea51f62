"""The DataPipes API of torchdata 0.7 to 0.9, built on `Pipe`.

Most DataPipes have two spellings: a functional form, which is a chain method such as
`pipe.map(fn)`, and a class form, such as `Mapper(pipe, fn)`.
"""

from torch.utils.data import DataChunk

from shardpipes.datapipes import iter, map
from shardpipes.datapipes.registry import functional_datapipe

__all__ = ["DataChunk", "functional_datapipe", "iter", "map"]
