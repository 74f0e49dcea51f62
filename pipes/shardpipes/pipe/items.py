"""The chain methods that transform, drop, prefetch or cache items."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from shardpipes import checks
from shardpipes.media.audio import AudioOptions
from shardpipes.media.crops import Crop
from shardpipes.media.decode import Decoder
from shardpipes.media.images import ImageOptions
from shardpipes.media.video import Place, VideoOptions
from shardpipes.pipe.chaining import Chaining
from shardpipes.plan.windows import add_windows
from shardpipes.stages import fields
from shardpipes.stages.cache import Cache
from shardpipes.stages.custom import Apply, ResumableStage
from shardpipes.stages.elementwise import Filter, Map
from shardpipes.stages.expand import Expand, FlatMap, itself
from shardpipes.stages.positional import Enumerate
from shardpipes.stages.random_map import RandomMap
from shardpipes.stages.row_values import RowValues
from shardpipes.stages.skipping import OnError, skips
from shardpipes.stages.threads import Prefetch, ThreadedMap
from shardpipes.stages.tokenizing.tokenize import tokenize_stage

if TYPE_CHECKING:
    from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class ItemMethods(Chaining[T_co]):
    """The methods of `Pipe` that work on single items."""

    @overload
    def map(
        self, fn: Callable[[T_co], U], *, num_threads: int = 0, on_error: OnError = "raise"
    ) -> "Pipe[U]": ...

    @overload
    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any,
        output_col: Any = None,
        *,
        num_threads: int = 0,
        on_error: OnError = "raise",
    ) -> "Pipe[Any]": ...

    def map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        *,
        num_threads: int = 0,
        on_error: OnError = "raise",
    ) -> "Pipe[Any]":
        """Yield `fn(item)`.

        Args:
            fn: A function of an item. Each worker calls it only on its own share, so it must keep
                no state.
            input_col: A key or position, or a list of them. `fn` then gets those columns, and its
                result replaces them.
            output_col: Put the result there instead; -1 appends it.
            num_threads: Run `fn` in this many threads, keeping the order.
            on_error: "skip" leaves out the items for which `fn` raises, with a warning.

        Examples:
            >>> list(sp.source([{"x": 2}]).map(str, "x", "text"))
            [{'x': 2, 'text': '2'}]
        """
        arguments = (
            (self._graph,),
            fields.field_updater(fn, input_col, output_col),
            skips(on_error),
        )
        threads = checks.integer("num_threads", num_threads, 0)
        return self._then_map(ThreadedMap(*arguments, threads) if threads else Map(*arguments))

    def random_map(self, fn: Callable[[T_co, np.random.Generator], U]) -> "Pipe[U]":
        """Yield `fn(item, rng)`, with a reproducible random generator for each sample.

        The generator depends on the seed, the epoch, the sample, and the repeat of a `cycle`.

        Args:
            fn: It takes an item and a `numpy.random.Generator`.

        Examples:
            >>> noisy = sp.source([10, 20]).random_map(lambda x, rng: x + rng.random())
            >>> [int(x) for x in noisy]
            [10, 20]
        """
        return self._then(RandomMap((self._graph,), checks.function("fn", fn)))

    @overload
    def filter(self, fn: Callable[[T_co], object]) -> "Pipe[T_co]": ...

    @overload
    def filter(self, fn: Callable[..., object], input_col: Any) -> "Pipe[T_co]": ...

    def filter(self, fn: Callable[..., Any], input_col: Any = None) -> "Pipe[T_co]":
        """Keep the items for which `fn` is true. The result has no `len()`.

        Args:
            fn: It takes an item, and must keep no state.
            input_col: A key or position, or a list of them, to give `fn` in place of the item.

        Examples:
            >>> list(sp.source(range(5)).filter(lambda x: x % 2))
            [1, 3]
        """
        return self._then(
            Filter((self._graph,), fields.field_reader(fn, input_col), {"input_col": input_col})
        )

    def flatmap(
        self, fn: Callable[..., Iterable[U]] | None = None, input_col: Any = None
    ) -> "Pipe[U]":
        """Yield everything in `fn(item)`. The result has no `len()`.

        Args:
            fn: It returns or yields any number of items. Without it, each item is taken apart.
            input_col: A key or position, or a list of them, to give `fn` in place of the item.

        Examples:
            >>> list(sp.source(["a b", "c"]).flatmap(str.split))
            ['a', 'b', 'c']
        """
        expand = fields.field_reader(itself if fn is None else fn, input_col)
        return self._expand("flatmap", expand, input_col=input_col)

    def expand(self, counts: str | ArrayLike, fn: Callable[[T_co, int], U]) -> "Pipe[U]":
        """Turn each item into a known number of items, such as the clips of a recording.

        Unlike after `flatmap`, the pipe keeps its `len()`, a later shuffle permutes the new items,
        and each rank makes only its own. Maps before this step run once for each new item. A later
        `random_split` keeps the items of one record together, or raises if its `key` does not.

        Args:
            counts: How many items each row of the source gives, which may be 0. It is the name of a
                field of those rows, or a list, array or tensor in source order.
            fn: It takes an item and a number k below the item's count, and returns the k-th new
                item. It may set the fields of a dict, but must change nothing else in place.

        Examples:
            >>> list(sp.source(["ab", "", "c"]).expand([2, 0, 1], lambda text, k: text[k]))
            ['a', 'b', 'c']
        """
        values = RowValues("counts", counts, self._graph)
        return self._then(Expand((self._graph,), values, checks.function("fn", fn)))

    def map_batches(self, fn: Callable[[list[T_co]], Iterable[U]], batch_size: int) -> "Pipe[U]":
        """Call `fn` on lists of items, and yield its results one by one.

        Args:
            fn: It takes a list, and returns or yields any number of items.
            batch_size: The items in a list. The last may have fewer.

        Examples:
            >>> list(sp.source(range(5)).map_batches(reversed, 3))
            [2, 1, 0, 4, 3]
        """
        size = checks.integer("batch_size", batch_size)
        return self._then(FlatMap((self._graph,), checks.function("fn", fn), "map_batches", size))

    def enumerate(self, starting_index: int = 0) -> "Pipe[tuple[int, T_co]]":
        """Yield `(index, item)`. After `sharding_filter`, no two ranks or workers share an index.

        Args:
            starting_index: The first index.

        Examples:
            >>> list(sp.source(["a", "b"]).enumerate(1))
            [(1, 'a'), (2, 'b')]
        """
        start = checks.integer("starting_index", starting_index, None)
        return self._then(Enumerate((self._graph,), start))

    def apply(
        self, stage: Callable[[Iterator[T_co]], Iterable[U]] | ResumableStage[Any, U]
    ) -> "Pipe[U]":
        """Run each worker's items through a stage of your own.

        Args:
            stage: A generator function that takes an iterator, or an `sp.ResumableStage`. A resume
                runs a function again from the start of the epoch.

        Examples:
            >>> from itertools import accumulate
            >>> list(sp.source([1, 2, 3]).apply(accumulate))
            [1, 3, 6]
        """
        fn = stage if isinstance(stage, ResumableStage) else checks.function("stage", stage)
        return self._then(Apply((self._graph,), fn))

    def decode(
        self,
        *,
        image: str | Sequence[str] | None = None,
        mask: str | Sequence[str] | None = None,
        audio: str | Sequence[str] | None = None,
        video: str | Sequence[str] | None = None,
        root: str | os.PathLike[str] | None = None,
        image_mode: str | None = None,
        exif: bool | None = None,
        image_size: int | tuple[int, int] | None = None,
        crop: Crop | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        frames: int | None = None,
        frame_step: int | None = None,
        clip: Place = "center",
        on_error: OnError = "raise",
    ) -> "Pipe[dict[str, Any]]":
        """Decode the fields of dicts. Images become CHW, video TCHW, and audio (waveform, rate).

        A field of bytes is decoded if its name is a known extension, as in `read_tar`'s samples:
        images, `wav`, `flac`, `json`, `txt`, `cls` and `npy`. Others, pickles too, stay bytes.
        After `batch` or `batch_by`, each dict of a batch is decoded.

        Args:
            image: Further fields with an image, as bytes, a path, or the Hub's `{bytes, path}`.
            mask: Fields with an image of class ids or depths, in the same forms. They keep their
                stored values, are resized by the nearest pixel, and get their photo's crop.
            audio: Further fields with a clip, in the same forms. A dict may add an "offset" and a
                "duration", in seconds, and then only that segment is decoded.
            video: Fields with a video, in the same forms, which becomes uint8 of frames x channels
                x height x width. A dict may add an "offset" and a "duration", in seconds.
            root: The folder that relative paths start at. By default, the working directory.
            image_mode: "RGB", "RGBA" or "L" for uint8 with those channels, and not the file's;
                "raw" for the stored values and dtype.
            exif: Whether to turn images upright, as their EXIF orientation says. By default they
                are turned, except under `image_mode="raw"`.
            image_size: Decode straight to this (height, width), or to a square.
            crop: With `image_size`, keep the "center", or a "random" resized crop that is seeded as
                in `random_map`. By default the whole image is stretched. A clip has one box.
            sample_rate: Resample audio to this many frames a second.
            mono: Whether to average the channels of audio into one.
            frames: How many frames of a video to decode: the middles of equal stretches, unless
                `frame_step` is given. By default, all.
            frame_step: Take frames that are this far apart.
            clip: With `frames` and `frame_step`, take them from the "center", or from a "random"
                place that is seeded as a crop is.
            on_error: "skip" leaves out the samples that can't be decoded, with a warning.

        Examples:
            >>> rows = sp.source([{"photo": b"P5 4 2 255 " + bytes(8), "cls": b"7"}])
            >>> [sample] = rows.decode(image="photo", image_mode="RGB", image_size=2)
            >>> sample["photo"].shape, sample["cls"]
            (torch.Size([3, 2, 2]), 7)
        """
        options = ImageOptions.checked(image_mode, exif, image_size, crop)
        sampling = VideoOptions.checked(frames, frame_step, clip)
        fields = {"image": image, "mask": mask, "audio": audio, "video": video}
        conversion = AudioOptions.checked(sample_rate, mono)
        decoder = Decoder.checked(options, sampling, conversion, root, **fields)
        return self._then_map(decoder.after(self._graph, skips(on_error)))

    def tokenize(
        self,
        tokenizer: Any,
        field: str = "text",
        max_length: int | None = None,
        *,
        keep: str | Sequence[str] = (),
        on_error: OnError = "raise",
    ) -> "Pipe[dict[str, Any]]":
        """Turn each text or chat into a dict of token ids. The pipe keeps its `len()`.

        A text gives "input_ids", which end in one end token. A list of messages goes through the
        chat template, with the row's "tools" and "chat_template_kwargs" if it has them. It also
        gives "labels", which are -100 outside the assistant's turns.

        Args:
            tokenizer: One of transformers or of `tokenizers`, as it is at this call. A state that
                was saved with another is refused.
            field: Where a dict has its text or its messages. An item may also be just that.
            max_length: Cut longer samples to this many tokens. A text keeps its end token.
            keep: The fields to keep beside the tokens.
            on_error: "skip" leaves out the samples that can't be tokenized, or that have nothing to
                learn, with a warning.

        Examples:
            >>> from tokenizers import Tokenizer, models
            >>> tokenizer = Tokenizer(models.BPE({"<eos>": 0, "a": 1, "b": 2}, []))
            >>> list(sp.source([{"text": "abba", "id": 7}]).tokenize(tokenizer, keep="id"))
            [{'input_ids': [1, 2, 2, 1, 0], 'id': 7}]
        """
        stage = tokenize_stage(self._graph, tokenizer, field, max_length, keep, skips(on_error))
        return self._then_map(stage)

    def windows(
        self, offsets: Mapping[str, Iterable[int]], within: str | None = None
    ) -> "Pipe[dict[str, Any]]":
        """Replace some fields of each row by their values in the rows around it.

        The pipe must have a `len()`, and keeps it. A shuffle or `sharding_filter` acts on the
        windows, also if it was chained earlier. An offset that leaves the data repeats the edge
        row, and is true in the added field `<field>_is_pad`.

        Args:
            offsets: For each field, the rows to stack, counted from the row itself. Numbers and
                vectors become one array, and other values a list.
            within: A field of the source's rows, such as an episode's number. A window stays inside
                the run of rows that have one value there, and `random_split` keeps runs whole.

        Examples:
            >>> rows = sp.from_arrays(action=[10, 11, 12, 13], episode=[0, 0, 0, 1])
            >>> window = rows.windows({"action": [0, 1, 2]}, within="episode")[1]
            >>> window["action"].tolist(), window["action_is_pad"].tolist()
            ([11, 12, 12], [False, False, True])
        """
        return self._then(add_windows(self._graph, offsets, within))

    def prefetch(self, buffer_size: int = 10) -> "Pipe[T_co]":
        """Run the stages up to here in a thread.

        Args:
            buffer_size: The most items that the thread prepares ahead.

        Examples:
            >>> list(sp.source(range(3)).map(str).prefetch(2))
            ['0', '1', '2']
        """
        return self._then(Prefetch((self._graph,), checks.integer("buffer_size", buffer_size)))

    def in_memory_cache(self) -> "Pipe[T_co]":
        """Keep each sample in this process once it is made. Orders still change with the epoch.

        Examples:
            >>> calls = []
            >>> pipe = sp.source(range(3)).map(calls.append).in_memory_cache()
            >>> _ = list(pipe), list(pipe)
            >>> calls
            [0, 1, 2]
        """
        return self._then(Cache((self._graph,)))
