"""The `decode` stage. It decodes tar members by their extension, and other fields by name."""

import io
import json
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from shardpipes import checks
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Role
from shardpipes.errors import DataError
from shardpipes.formats.base import read_record
from shardpipes.formats.tar import FILE_KEY, Tar
from shardpipes.media.codecs import ImageMode, decode_audio, decode_image
from shardpipes.media.crops import Framing
from shardpipes.sources.files.source import Files
from shardpipes.stages.elementwise import Map
from shardpipes.stages.random_map import RandomMap
from shardpipes.storage.compression import compressed, decompressed, strip_compression
from shardpipes.storage.urls import is_url, redacted

Codec = Callable[[bytes], Any]

_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "ppm", "pgm", "pbm", "tif", "tiff")
# Pickles (pkl, pyd, pt, pth) are absent on purpose: loading one runs code.
_DECODERS: dict[str, Codec] = {
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "cls": int,
    **dict.fromkeys(("txt", "text"), lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(("wav", "flac"), decode_audio),
}


@dataclass(frozen=True, eq=False)
class Decode(Map):
    """The `decode` stage when it uses no random numbers."""

    name = "decode"


@dataclass(frozen=True, eq=False)
class RandomDecode(RandomMap):
    """The `decode` stage with `crop="random"`, which gets a generator for each sample."""

    name = "decode"

    def arguments(self) -> dict[str, Any]:
        return {"crop": "random"}


@dataclass(frozen=True)
class Decoder:
    """The options of `decode`, and the function that decodes a sample with them."""

    images: tuple[str, ...]  # the fields that image= names
    clips: tuple[str, ...]  # the fields that audio= names
    image_mode: str | None
    exif: bool
    framing: Framing | None

    @classmethod
    def checked(
        cls, image: Any, audio: Any, image_mode: str | None, exif: bool, framing: Framing | None
    ) -> "Decoder":
        """Validate the arguments of `decode`, and check that the libraries are installed."""
        images, clips = _names("image", image), _names("audio", audio)
        if both := sorted({*images} & {*clips}):
            raise ValueError(f"image= and audio= both name {both[0]!r}; a field holds only one")
        # Check here, as on_error="skip" would mistake a missing library for bad samples.
        for wanted, module, extra in (
            (images, "PIL.Image", "image"),
            (framing, "simplejpeg", "image"),
            (clips, "soundfile", "audio"),
        ):
            if wanted:
                checks.optional_module(module, extra)
        mode = checks.choice("image_mode", image_mode, (None, *get_args(ImageMode)))
        return cls(images, clips, mode, checks.flag("exif", exif), framing)

    def after(self, graph: Stage, skips: bool) -> Decode | RandomDecode:
        """Return the stage that decodes the samples of `graph`."""
        random_crop = self.framing is not None and self.framing.crop == "random"
        return (RandomDecode if random_crop else Decode)(
            (_with_file_names(graph),), self.sample, skips
        )

    def sample(
        self, sample: Mapping[str, Any], rng: np.random.Generator | None = None
    ) -> dict[str, Any]:
        """Return a copy of `sample` with its fields decoded."""
        self._check_fields(sample)
        framing = self.framing and (self.framing if rng is None else self.framing.drawn(rng))
        image = partial(decode_image, mode=self.image_mode, exif=self.exif, framing=framing)
        decoded = {}
        for name, value in sample.items():
            try:
                decoded[name] = self._decode_field(name, value, image)
            except ImportError:
                raise
            except Exception as error:  # each codec has error types of its own
                raise DataError(
                    f"{_describe_field(sample, name)} can't be decoded: {error}"
                ) from error
        decoded.pop(FILE_KEY, None)
        return decoded

    def _check_fields(self, sample: Any) -> None:
        if not isinstance(sample, Mapping):
            remedy = "; call it before batch" if isinstance(sample, list) else ""
            raise TypeError(
                f"decode takes dicts, such as read_tar's, not a {type(sample).__name__}{remedy}"
            )
        for argument, names in (("image", self.images), ("audio", self.clips)):
            if names and not any(name in sample for name in names):
                subject = f"the sample {sample['__key__']!r}" if "__key__" in sample else "a sample"
                raise DataError(
                    f"{argument}= names {', '.join(map(repr, names))}, but {subject} has only "
                    f"{[name for name in sample if name != FILE_KEY]}"
                )

    def _decode_field(self, name: str, value: Any, image: Codec) -> Any:
        """Decode one field. A field that is not named and has no known extension is unchanged."""
        if name in self.images or name in self.clips:
            return _decode_named(name, value, image if name in self.images else decode_audio)
        if not isinstance(value, bytes):
            return value
        extension = strip_compression(f".{name}").rpartition(".")[2].lower()
        codec = image if extension in _IMAGES else _DECODERS.get(extension)
        return value if codec is None else codec(_decompress(name, value))


def _names(argument: str, value: Any) -> tuple[str, ...]:
    """Normalise the `image=` or `audio=` argument to a tuple of field names."""
    names = () if value is None else value if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{argument} must be a field's name or a list of names, not {reprlib.repr(value)}"
        )
    return tuple(names)


def _with_file_names(graph: Stage) -> Stage:
    """Make a tar source add its file's name to each sample, for `decode`'s errors.

    This is done only if no user function lies in between, as that would see the extra key.
    """
    if isinstance(graph, Files) and isinstance(graph.data.format, Tar):
        format = replace(graph.data.format, names_file=True)
        return replace(graph, data=replace(graph.data, format=format))
    if graph.traits & ({Role.SHARD, Behaviour.DROPS_FAILURES, Behaviour.RESAMPLES} | ANY_SHUFFLE):
        return graph.on(_with_file_names(graph.parent))
    return graph


def _decode_named(name: str, value: Any, codec: Codec) -> Any:
    """Decode a field that `image=` or `audio=` names: bytes, a path, a dict or a list."""
    if isinstance(value, list):
        return [_decode_named(name, item, codec) for item in value]
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:
        value = _bytes_or_path(value)
    if value is None:
        return None
    if isinstance(value, bytes | bytearray | memoryview):
        return codec(_decompress(name, bytes(value)))
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            f"it holds a {type(value).__name__}, and not bytes, a path, or a dict of them. If "
            "Hugging Face datasets has decoded it, cast the column to a type with decode=False"
        )
    if is_url(os.fspath(value)):
        raise ValueError("it is a URL, and decode opens only local files; fetch it in a map")
    return codec(Path(value).expanduser().read_bytes())


def _bytes_or_path(cell: Mapping[str, Any]) -> Any:
    """Return the bytes, or else the path, from a Hugging Face `{"bytes", "path"}` dict."""
    data, path = cell.get("bytes"), cell.get("path")
    if isinstance(data, list) or isinstance(path, list):
        raise TypeError("it is a column of a batch; call decode before batch")
    if data is None and "array" in cell:
        raise TypeError("it is decoded already, and has its values under 'array'")
    return path if data is None else data


def _decompress(name: str, data: bytes) -> bytes:
    """Decompress `data` if the field's name ends in a suffix such as .gz."""
    suffixes = f".{name}"
    return read_record(decompressed(io.BytesIO(data), suffixes)) if compressed(suffixes) else data


def _describe_field(sample: Mapping[str, Any], name: str) -> str:
    """Describe a field for an error message: as a tar member, or by its name and path."""
    value = sample[name]
    if "__key__" in sample and isinstance(value, bytes):
        file = f"{sample[FILE_KEY]}, " if FILE_KEY in sample else ""
        member = f"{sample['__key__']}.{name}"
        return f"{file}member {member!r}"
    path = value.get("path") if isinstance(value, Mapping) else value
    file = f" ({redacted(os.fspath(path)):.300})" if isinstance(path, str | os.PathLike) else ""
    return f"the field {name!r}{file}"
