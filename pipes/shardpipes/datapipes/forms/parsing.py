"""The functional forms that turn files into records."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from shardpipes import checks
from shardpipes.datapipes.files import contents, routing, streams, tfrecord_examples
from shardpipes.datapipes.files.csv_rows import CsvRows
from shardpipes.datapipes.files.paragraphs import Paragraphs, by_newlines
from shardpipes.datapipes.files.webdataset import WebDataset
from shardpipes.datapipes.forms.shared import Forms, Next, with_length
from shardpipes.formats.base import MAX_RECORD_BYTES
from shardpipes.formats.lines import EndedLines

T_co = TypeVar("T_co", covariant=True)


class ParsingForms(Forms[T_co]):
    """The chain methods that turn files into records."""

    def read_from_stream(self, chunk: int | None = None) -> Next:
        """Turn each `(path, file)` into `(path, content)`.

        Args:
            chunk: The bytes or characters in each item; by default the whole file.

        Examples:
            >>> import io
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a", io.StringIO("xyz"))]).read_from_stream(2))
            [('a', 'xy'), ('a', 'z')]
        """
        if (size := checks.optional_integer("chunk", chunk)) is None:
            return self._each(streams.read_from_stream)
        return self._expand(
            "read_from_stream", partial(streams.chunks_from_stream, size), chunk=size
        )

    def readlines(
        self,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
    ) -> Next:
        """Yield `(path, line)` for the lines of each `(path, file)`.

        Args:
            skip_lines: The number of lines to skip at the top of each file.
            strip_newline: Leave out each line's ending.
            decode: Turn the lines of a binary file into str.
            encoding: The encoding to decode them with.
            errors: What to do with bytes that don't decode, as for `bytes.decode`.
            return_path: If false, yield only the lines.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a", b"one\\ntwo")]).readlines(decode=True))
            [('a', 'one'), ('a', 'two')]
        """
        read = contents.line_reader(
            skip_lines, strip_newline, decode, encoding, return_path, errors
        )
        return self._expand("readlines", read, skip_lines=skip_lines or None)

    def lines_to_paragraphs(self, joiner: Callable[[list[Any]], Any] = by_newlines) -> Next:
        """Join `(path, line)` items into `(path, paragraph)`, up to an empty line or a new path.

        Args:
            joiner: Makes a paragraph of a list of lines; by default, with newlines between.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> lines = IterableWrapper([("a", "1"), ("a", "2"), ("a", ""), ("a", "3")])
            >>> list(lines.lines_to_paragraphs(" ".join))
            [('a', '1 2'), ('a', '3')]
        """
        return self._then(Paragraphs.checked(self._graph, checks.function("joiner", joiner)))

    def parse_csv(
        self, *, as_tuple: bool = False, skip_blank_lines: bool = False, **options: Any
    ) -> Next:
        """Yield the rows of each `(path, file)`, as `csv.reader` does.

        Args:
            as_tuple: Make each row a tuple.
            skip_blank_lines: Leave out lines that hold only spaces, tabs and delimiters.
            **options: As for `parse_csv_as_dict`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a.csv", b"tea;3")]).parse_csv(delimiter=";"))
            [['tea', '3']]
        """
        skips = checks.flag("skip_blank_lines", skip_blank_lines)
        rows = replace(_csv_rows(tuple if as_tuple else list, **options), skip_blank_lines=skips)
        return self._expand("parse_csv", rows, **rows.arguments())

    def parse_csv_as_dict(self, **options: Any) -> Next:
        """Yield what `csv.DictReader` does. A quote that never closes is an error.

        Args:
            **options: `skip_lines`, `encoding`, `errors` and `return_path` as for `readlines`, and
                the reader's own, such as `delimiter`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a.csv", b"drink,cups\\ntea,3")]).parse_csv_as_dict())
            [{'drink': 'tea', 'cups': '3'}]
        """
        rows = _csv_rows(dict, **options)
        return self._expand("parse_csv_as_dict", rows, **rows.arguments())

    def parse_json_files(self, **options: Any) -> Next:
        """Turn each `(path, file)` into `(path, value)`.

        Args:
            **options: For `json.loads`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a.json", b"[1, 2]")]).parse_json_files())
            [('a.json', [1, 2])]
        """
        return self._each(partial(contents.json_value, options))

    def webdataset(self) -> Next:
        """Group neighbouring `(path, content)` items into dicts of `__key__` and `.extension`.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("7.txt", "cat"), ("7.cls", 0)]).webdataset())
            [{'__key__': '7', '.txt': 'cat', '.cls': 0}]
        """
        return self._then(WebDataset.checked(self._graph))

    def routed_decode(
        self, *handlers: routing.Handler, key_fn: Callable[[str], Any] = routing.extension_of
    ) -> Next:
        """Turn each `(path, file)` into `(path, value)`.

        Args:
            *handlers: Each is given the key and the data, and the first result that is not None
                wins. With none, text, class numbers, JSON and images are decoded, but no pickles.
            key_fn: Gives a path's key; by default its extension.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> list(IterableWrapper([("a.cls", b"7"), ("a.json", b"[1]")]).routed_decode())
            [('a.cls', 7), ('a.json', [1])]
        """
        chosen = [checks.function("a handler", handler) for handler in handlers] or [
            routing.default_handler
        ]
        return self._each(routing.Router(chosen, checks.function("key_fn", key_fn)))

    def load_from_tfrecord(
        self, spec: tfrecord_examples.Spec | None = None, length: int = -1
    ) -> Next:
        """Yield each `Example` or `SequenceExample` as a dict of tensors and lists of bytes.

        It needs the extra `tfrecord`.

        Args:
            spec: The features to keep, each with a `(shape, dtype)` or None.
            length: What `len` gives, unless it is -1.

        Examples:
            >>> from shardpipes.datapipes.iter import IterableWrapper
            >>> files = IterableWrapper(["train.tfrecord"]).open_files("b")
            >>> examples = files.load_from_tfrecord({"label": ((), torch.int64)})
        """
        checks.optional_module("google_crc32c", "tfrecord")
        read = partial(tfrecord_examples.examples, tfrecord_examples.checked(spec))
        return with_length(self._expand("load_from_tfrecord", read), length)


def _csv_rows(
    row_type: type,
    /,
    skip_lines: int = 0,
    strip_newline: bool = True,
    decode: bool = True,
    encoding: str = "utf-8",
    errors: str = "strict",
    return_path: bool = False,
    **fmtparams: Any,
) -> CsvRows:
    """Make the function that parses one CSV file.

    `strip_newline` and `decode` have no effect: rows are always decoded, and never hold a line
    ending.
    """
    format = EndedLines(MAX_RECORD_BYTES, encoding, errors=errors)
    return CsvRows(
        row_type, format, checks.integer("skip_lines", skip_lines, 0), return_path, fmtparams
    )
