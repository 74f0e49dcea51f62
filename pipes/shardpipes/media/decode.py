"""The `decode` stage. It decodes tar members by their extension, and other fields by name."""

import io
import json
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from shardpipes import checks
from shardpipes.core.graph import sources
from shardpipes.core.stage import Stage
from shardpipes.core.traits import ANY_SHUFFLE, Behaviour, Role
from shardpipes.errors import DataError
from shardpipes.formats.base import read_record
from shardpipes.formats.tar import FILE_KEY, Tar
from shardpipes.media.audio import decode_audio
from shardpipes.media.images import ImageOptions, decode_image
from shardpipes.sources.files.source import Files
from shardpipes.stages.elementwise import Map
from shardpipes.stages.random_map import RandomMap
from shardpipes.storage.compression import compressed, decompressed, strip_compression
from shardpipes.storage.urls import is_url, redacted

Codec = Callable[[bytes], Any]

_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "ppm", "pgm", "pbm", "tif", "tiff")
# How a JPEG, PNG, GIF, TIFF, WebP, AVIF or HEIC file starts.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(avif|heic)", re.DOTALL
)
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

    named: dict[str, tuple[str, ...]]  # the fields that image=, mask= and audio= name
    root: Path
    options: ImageOptions
    # The columns of `sp.datasets.load` that hold media, each with the kind: "Image" or "Audio".
    declared: dict[str, str] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, options: ImageOptions, root: str | os.PathLike[str] | None, **fields: Any
    ) -> "Decoder":
        """Validate the arguments of `decode`. `fields` are `image`, `mask` and `audio`."""
        named = {argument: _names(argument, value) for argument, value in fields.items()}
        for one, other in combinations(named, 2):
            if both := sorted({*named[one]} & {*named[other]}):
                raise ValueError(f"{one}= and {other}= both name {both[0]!r}; name it only once")
        if root is None:
            return cls(named, Path(), options)
        if is_url(os.fspath(root)):
            raise ValueError(f"root must be a local folder, not {redacted(os.fspath(root))}")
        if not any(named.values()):
            raise ValueError("root= is for fields of paths; name them in image=, mask= or audio=")
        return cls(named, Path(root).expanduser().absolute(), options)

    def after(self, graph: Stage, skips: bool) -> Decode | RandomDecode:
        """Return the stage that decodes the samples of `graph`."""
        if self.named["image"] or self.named["mask"] or self.options.framing:
            self.options.require_libraries()
        if self.named["audio"]:
            checks.optional_module("soundfile", "audio")
        stage = RandomDecode if self.options.is_random else Decode
        declared = {
            column: kind
            for source in sources(graph)
            if source.description is not None
            for kind in ("Image", "Audio")
            for column in source.description.columns_of(kind)
        }
        return stage((_with_file_names(graph),), replace(self, declared=declared).sample, skips)

    def sample(
        self, sample: Mapping[str, Any], rng: np.random.Generator | None = None
    ) -> dict[str, Any]:
        """Return a copy of `sample` with its fields decoded."""
        self._check_fields(sample)
        options, masks = self.options, self.named["mask"]
        crops, decoded = options.crops(rng), dict(sample)
        decode = partial(decode_image, exif=options.exif)
        photo = partial(decode, mode=options.mode, region_of=crops.of_photo)
        mask = partial(decode, mode="raw", region_of=crops.of_mask, nearest=True)
        # Masks come last, as they follow their photos.
        for name in sorted(sample, key=masks.__contains__) if masks else sample:
            try:
                image = mask if name in masks else photo
                decoded[name] = self._decode_field(name, sample[name], image)
            except ImportError:
                raise
            except Exception as error:  # each codec has error types of its own
                raise DataError(
                    f"{_describe_field(sample, name)} can't be decoded: {error}"
                ) from error
        if not (crops.has_photo or self.named["image"] or masks):
            self._check_without_images(sample, decoded)
        decoded.pop(FILE_KEY, None)
        return decoded

    def _check_fields(self, sample: Any) -> None:
        if not isinstance(sample, Mapping):
            remedy = "; call it before batch" if isinstance(sample, list) else ""
            raise TypeError(
                f"decode takes dicts, such as read_tar's, not a {type(sample).__name__}{remedy}"
            )
        for argument, names in self.named.items():
            if names and not any(name in sample for name in names):
                raise DataError(
                    f"{argument}= names {', '.join(map(repr, names))}, but {_contents(sample)}"
                )

    def _check_without_images(self, sample: Mapping[str, Any], decoded: dict[str, Any]) -> None:
        """Raise if options for images were given in vain. A text among photos is no mistake."""
        argument = "image_size" if self.options.framing else self.options.mode and "image_mode"
        if not argument:
            return
        left = [name for name in sample if decoded[name] is sample[name]]
        if any(self.declared.get(name) == "Image" and _is_encoded(sample[name]) for name in sample):
            return
        if any(sample[name] is None and _extension(name) in _IMAGES for name in left):
            return
        images = [name for name in left if _holds_image(sample[name])]
        if images or len(left) == len(sample):
            raise DataError(
                f"{argument}= has no image to apply to: {_contents(sample)}. Name the field, as in "
                f"decode(image={images[0] if images else '...'!r}, {argument}=...)"
            )

    def _decode_field(self, name: str, value: Any, image: Codec) -> Any:
        """Decode one field. A field that is not named and has no known extension is unchanged."""
        for argument, names in self.named.items():
            if name in names:
                codec = decode_audio if argument == "audio" else image
                return _decode_named(name, value, codec, self.root)
        if name in self.declared and _is_encoded(value):
            codec = decode_audio if self.declared[name] == "Audio" else image
            return _decode_named(name, value, codec, self.root)
        if not isinstance(value, bytes):
            return value
        extension = _extension(name)
        implied = image if extension in _IMAGES else _DECODERS.get(extension)
        return value if implied is None else implied(_decompress(name, value))


@lru_cache(maxsize=256)
def _extension(name: str) -> str:
    return strip_compression(f".{name}").rpartition(".")[2].lower()


def _is_encoded(value: Any) -> bool:
    """Whether a column of media still holds `{"bytes", "path"}` dicts, or nothing."""
    if isinstance(value, list):
        return all(map(_is_encoded, value))
    return value is None or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def _holds_image(value: Any) -> bool:
    """Whether `value` is the bytes of an image, or a Hugging Face dict of them."""
    data = value.get("bytes") if isinstance(value, Mapping) else value
    return isinstance(data, bytes) and _IMAGE_START.match(data) is not None


def _contents(sample: Mapping[str, Any]) -> str:
    """Say which fields a sample has, for an error message."""
    subject = f"the sample {sample['__key__']!r}" if "__key__" in sample else "a sample"
    return f"{subject} has only {[name for name in sample if name != FILE_KEY]}"


def _names(argument: str, value: Any) -> tuple[str, ...]:
    """Normalise the `image=`, `mask=` or `audio=` argument to a tuple of field names."""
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


def _decode_named(name: str, value: Any, codec: Codec, root: Path) -> Any:
    """Decode a field that an argument names: bytes, a path, a dict or a list."""
    if isinstance(value, list):
        return [_decode_named(name, item, codec, root) for item in value]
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
    return codec((root / Path(value).expanduser()).read_bytes())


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
