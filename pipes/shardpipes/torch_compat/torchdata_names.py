"""The advice in the error for a torchdata method or argument that is used on a plain pipe."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

T = TypeVar("T", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

_OR_DATAPIPES = (
    "or start the chain from shardpipes.datapipes.iter, whose IterableWrapper also takes a pipe"
)
_BY_URL = "give a reader, such as sp.read_lines, the URL"

# Each piece of advice, with the names of the torchdata methods that it is for.
_ADVICE = {
    "use .enumerate()": "add_index",
    "use .map(fn, num_threads=n)": "async_map_batches threadpool_map",
    "use .map(fn)": "check_hash drop flatten read_from_stream slice",
    "use .flatmap(fn)": "load_from_rar load_from_zip repeat",
    "use .flatmap(fn).shuffle()": "shuffled_flatmap",
    "use .local_shuffle(buffer_size) before .batch()": "in_batch_shuffle",
    "use .apply(generator_function)": "lines_to_paragraphs zip_longest",
    "use .demux(n, classifier_fn)": "round_robin_demux",
    "use .fork(n) and .map(fn)": "unzip",
    "use .zip_with_map(dict(other.unsharded()), key_fn)": "zip_with_iter",
    "use dict(pipe.unsharded())": "to_map_datapipe",
    "use sp.mix(pipes, weights, stop='all')": "mux_longest",
    "use .sharding_filter()": "sharding_round_robin_dispatch",
    "use .shuffle(seed=)": "set_seed",
    "leave it out, as len() is exact": "set_length",
    "leave it out, as readers decompress files": "decompress extract load_from_bz2 load_from_xz",
    "use sp.fullsync(loader)": "fullsync",
    "use the loader's pin_memory=True": "pin_memory",
    "give a reader, such as sp.read_lines, the folder": "list_files",
    "give a reader, such as sp.read_lines, the paths": "open_files",
    "use sp.read_lines": "readlines",
    "use sp.read_csv": "parse_csv parse_csv_as_dict",
    "use sp.read_json": "parse_json_files",
    "use sp.read_tar": "load_from_tar webdataset",
    "use sp.read_parquet": "dataframe load_parquet_as_df",
    "use sp.read_files with a format": "load_from_tfrecord",
    "use sp.read_tar(paths).decode()": "routed_decode",
    "use sp.write": "save_by_fsspec save_by_iopath save_to_disk",
    "give a reader the range, as in 'a-{00..15}.tar'": "shard_expand",
    _BY_URL: (
        "end_caching on_disk_cache read_from_http read_from_remote read_from_gdrive "
        "list_files_by_ais load_files_by_ais list_files_by_s3 load_files_by_s3 "
        "list_files_by_fsspec open_files_by_fsspec list_files_by_iopath open_files_by_iopath"
    ),
}
METHODS = {name: advice for advice, names in _ADVICE.items() for name in names.split()}

_NO_BUFFER = "leave it out, as nothing is buffered"
# For each method of `Pipe`, the arguments that only torchdata's has, with advice for each.
ARGUMENTS = {
    "batch": {"wrapper_class": "follow it with .map(wrapper_class)"},
    "bucketbatch": {"use_in_batch_shuffle": "leave it out"},
    "collate": {"conversion": "write collate_fn="},
    "demux": {"buffer_size": _NO_BUFFER},
    "filter": {"filter_fn": "write fn="},
    "fork": {"buffer_size": _NO_BUFFER, "copy": "follow it with .map(copy.deepcopy)"},
    "in_memory_cache": {"size": "leave it out"},
    "map_batches": {"input_col": "put a .map(itemgetter(column)) before it"},
    "max_token_bucketize": {"include_padding": "leave it out, as padding always counts"},
    "random_split": {"total_length": "leave it out", "target": "pick from the list it returns"},
    "sharding_filter": {"sharding_group_filter": "leave it out, as it splits ranks and workers"},
    "shuffle": {"unbatch_level": "put .unbatch(level) before it"},
}


def counterpart(name: str) -> str:
    """Return the end of the error for a missing method: what to use, if it is torchdata's."""
    return f", which is torchdata's: {METHODS[name]}, {_OR_DATAPIPES}" if name in METHODS else ""


def naming_counterparts(cls: T) -> T:
    """Decorate `Pipe`, so that its methods reject torchdata's arguments with advice."""
    for name, arguments in ARGUMENTS.items():
        setattr(cls, name, _refusing(getattr(cls, name), arguments))
    return cls


def _refusing(method: F, arguments: dict[str, str]) -> F:
    """Wrap a method so that it raises TypeError, with advice, for the keywords in `arguments`."""

    @wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in filter(arguments.__contains__, kwargs):
            raise TypeError(
                f"{method.__name__} has no argument {name}=, which is torchdata's: "
                f"{arguments[name]}, {_OR_DATAPIPES}"
            )
        return method(*args, **kwargs)

    return cast(F, checked)
