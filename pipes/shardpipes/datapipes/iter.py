"""The class forms of torchdata's iterable DataPipes.

Most only call the chain method that they name, and `Form` generates their docstrings.
"""

from typing import TypeVar

from shardpipes.datapipes.base import IterDataPipe
from shardpipes.datapipes.forms.classes import (
    Form,
    IterableWrapper,
    MapToIterConverter,
    SampleMultiplexer,
    Sampler,
)
from shardpipes.datapipes.forms.file_classes import (
    FileLister,
    FSSpecFileLister,
    IoPathFileLister,
    RoutedDecoder,
    Unavailable,
)

__all__ = [
    "AISFileLister",
    "AISFileLoader",
    "BatchAsyncMapper",
    "BatchMapper",
    "Batcher",
    "BucketBatcher",
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "Collator",
    "Concater",
    "Cycler",
    "DataFrameMaker",
    "Decompressor",
    "Demultiplexer",
    "Dropper",
    "EndOnDiskCacheHolder",
    "Enumerator",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "FileLister",
    "FileOpener",
    "Filter",
    "FlatMapper",
    "Flattener",
    "Forker",
    "FullSync",
    "GDriveReader",
    "Grouper",
    "HashChecker",
    "Header",
    "HttpReader",
    "HuggingFaceHubReader",
    "InBatchShuffler",
    "InMemoryCacheHolder",
    "IndexAdder",
    "IoPathFileLister",
    "IoPathFileOpener",
    "IoPathSaver",
    "IterDataPipe",
    "IterKeyZipper",
    "IterableWrapper",
    "JsonParser",
    "LengthSetter",
    "LineReader",
    "MapKeyZipper",
    "MapToIterConverter",
    "Mapper",
    "MaxTokenBucketizer",
    "Multiplexer",
    "MultiplexerLongest",
    "OnDiskCacheHolder",
    "OnlineReader",
    "ParagraphAggregator",
    "ParquetDataFrameLoader",
    "PinMemory",
    "Prefetcher",
    "RandomSplitter",
    "RarArchiveLoader",
    "Repeater",
    "RoundRobinDemultiplexer",
    "RoutedDecoder",
    "Rows2Columnar",
    "S3FileLister",
    "S3FileLoader",
    "SampleMultiplexer",
    "Sampler",
    "Saver",
    "ShardExpander",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "ShuffledFlatMapper",
    "Shuffler",
    "Slicer",
    "StreamReader",
    "TFRecordLoader",
    "TarArchiveLoader",
    "ThreadPoolMapper",
    "UnBatcher",
    "UnZipper",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
    "Zipper",
    "ZipperLongest",
]

T_co = TypeVar("T_co", covariant=True)


class BatchAsyncMapper(Form[T_co], method="async_map_batches"): ...


class BatchMapper(Form[T_co], method="map_batches"): ...


class Batcher(Form[T_co], method="batch"): ...


class BucketBatcher(Form[T_co], method="bucketbatch"): ...


class Collator(Form[T_co], method="collate"): ...


class Concater(Form[T_co], method="concat"): ...


class Cycler(Form[T_co], method="cycle"): ...


class Demultiplexer(Form[T_co], method="demux"): ...


class Dropper(Form[T_co], method="drop"): ...


class Enumerator(Form[T_co], method="enumerate"): ...


class Filter(Form[T_co], method="filter"): ...


class FlatMapper(Form[T_co], method="flatmap"): ...


class Flattener(Form[T_co], method="flatten"): ...


class Forker(Form[T_co], method="fork"): ...


class FullSync(Form[T_co], method="fullsync"): ...


class Grouper(Form[T_co], method="groupby"): ...


class Header(Form[T_co], method="header"): ...


class InBatchShuffler(Form[T_co], method="in_batch_shuffle"): ...


class InMemoryCacheHolder(Form[T_co], method="in_memory_cache"): ...


class IndexAdder(Form[T_co], method="add_index"): ...


class IterKeyZipper(Form[T_co], method="zip_with_iter"): ...


class LengthSetter(Form[T_co], method="set_length"): ...


class MapKeyZipper(Form[T_co], method="zip_with_map"): ...


class Mapper(Form[T_co], method="map"): ...


class MaxTokenBucketizer(Form[T_co], method="max_token_bucketize"): ...


class Multiplexer(Form[T_co], method="mux"): ...


class MultiplexerLongest(Form[T_co], method="mux_longest"): ...


class PinMemory(Form[T_co], method="pin_memory"): ...


class Prefetcher(Form[T_co], method="prefetch"): ...


class RandomSplitter(Form[T_co], method="random_split"): ...


class Repeater(Form[T_co], method="repeat"): ...


class RoundRobinDemultiplexer(Form[T_co], method="round_robin_demux"): ...


class Rows2Columnar(Form[T_co], method="rows2columnar"): ...


class ShardingFilter(Form[T_co], method="sharding_filter"): ...


class ShardingRoundRobinDispatcher(Form[T_co], method="sharding_round_robin_dispatch"): ...


class ShuffledFlatMapper(Form[T_co], method="shuffled_flatmap"): ...


class Shuffler(Form[T_co], method="shuffle"): ...


class Slicer(Form[T_co], method="slice"): ...


class ThreadPoolMapper(Form[T_co], method="threadpool_map"): ...


class UnBatcher(Form[T_co], method="unbatch"): ...


class UnZipper(Form[T_co], method="unzip"): ...


class Zipper(Form[T_co], method="zip"): ...


class ZipperLongest(Form[T_co], method="zip_longest"): ...


# Files.


class Bz2FileLoader(Form[T_co], method="load_from_bz2"): ...


class CSVDictParser(Form[T_co], method="parse_csv_as_dict"): ...


class CSVParser(Form[T_co], method="parse_csv"): ...


class Decompressor(Form[T_co], method="decompress"): ...


class EndOnDiskCacheHolder(Form[T_co], method="end_caching"): ...


class Extractor(Form[T_co], method="extract"): ...


class FSSpecFileOpener(Form[T_co], method="open_files_by_fsspec"): ...


class FSSpecSaver(Form[T_co], method="save_by_fsspec"): ...


class FileOpener(Form[T_co], method="open_files"): ...


class HashChecker(Form[T_co], method="check_hash"): ...


class HttpReader(Form[T_co], method="read_from_http"): ...


class IoPathFileOpener(Form[T_co], method="open_files_by_iopath"): ...


class IoPathSaver(Form[T_co], method="save_by_iopath"): ...


class JsonParser(Form[T_co], method="parse_json_files"): ...


class LineReader(Form[T_co], method="readlines"): ...


class OnDiskCacheHolder(Form[T_co], method="on_disk_cache"): ...


class OnlineReader(Form[T_co], method="read_from_remote"): ...


class ParagraphAggregator(Form[T_co], method="lines_to_paragraphs"): ...


class RarArchiveLoader(Form[T_co], method="load_from_rar"): ...


class S3FileLister(Form[T_co], method="list_files_by_s3"): ...


class S3FileLoader(Form[T_co], method="load_files_by_s3"): ...


class Saver(Form[T_co], method="save_to_disk"): ...


class ShardExpander(Form[T_co], method="shard_expand"): ...


class StreamReader(Form[T_co], method="read_from_stream"): ...


class TFRecordLoader(Form[T_co], method="load_from_tfrecord"): ...


class TarArchiveLoader(Form[T_co], method="load_from_tar"): ...


class WebDataset(Form[T_co], method="webdataset"): ...


class XzFileLoader(Form[T_co], method="load_from_xz"): ...


class ZipArchiveLoader(Form[T_co], method="load_from_zip"): ...


# These need a service or torcharrow, and raise when they are called.


class AISFileLister(Unavailable, like="list_files_by_ais"): ...


class AISFileLoader(Unavailable, like="load_files_by_ais"): ...


class DataFrameMaker(Unavailable, like="dataframe"): ...


class GDriveReader(Unavailable, like="read_from_gdrive"): ...


class ParquetDataFrameLoader(Unavailable, like="load_parquet_as_df"): ...


class HuggingFaceHubReader(
    Unavailable, needs="the Hub; give IterableWrapper what datasets.load_dataset returns"
): ...
