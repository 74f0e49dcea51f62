"""File formats: finding and parsing a file's records. Subclass `RecordFormat` to add your own."""

from shardpipes.formats.custom import RecordFormat
from shardpipes.formats.table import register

__all__ = ["RecordFormat", "register"]
