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
from shardpipes.media.audio import AudioOptions, decode_audio
from shardpipes.media.images import ImageOptions, decode_image
from shardpipes.media.segments import OffsetBesideError, Segment, check_no_span_beside
from shardpipes.media.video import VideoOptions, decode_video
from shardpipes.sources.files.source import Files
from shardpipes.stages.elementwise import Map
from shardpipes.stages.random_map import RandomMap
from shardpipes.stages.skipping import Failed, PartlyFailed
from shardpipes.storage.compression import compressed, decompressed, strip_compression
from shardpipes.storage.urls import is_url, redacted

Codec = Callable[[Segment], Any]

_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "ppm", "pgm", "pbm", "tif", "tiff")
_AUDIO = ("wav", "flac")
# Fields with such names hold audio, which is decoded only where audio= names them.
_AUDIO_NAME = re.compile(r"(^|[._])(audio(_?(file)?path)?|wav|flac|mp3|ogg|opus|m4a|aac)$", re.I)
# How a JPEG, PNG, GIF, TIFF, WebP, AVIF or HEIC file starts.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(avif|heic)", re.DOTALL
)
# Pickles (pkl, pyd, pt, pth) are absent on purpose: loading one runs code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "cls": int,
    **dict.fromkeys(("txt", "text"), lambda data: data.decode("utf-8-sig")),
}


@dataclass(frozen=True, eq=False)
class Decode(Map):
    """The `decode` stage when it uses no random numbers."""

    name = "decode"
    never_skipped = (OffsetBesideError,)


@dataclass(frozen=True, eq=False)
class RandomDecode(RandomMap):
    """The `decode` stage with a random crop or clip, which gets a generator for each sample."""

    random: tuple[str, ...] = ("crop",)  # the arguments that are "random"

    name = "decode"
    never_skipped = Decode.never_skipped

    def arguments(self) -> dict[str, Any]:
        return dict.fromkeys(self.random, "random")


@dataclass(frozen=True)
class Decoder:
    """The options of `decode`, and the function that decodes a sample with them."""

    named: dict[str, tuple[str, ...]]  # the fields that image=, mask=, audio= and video= name
    root: Path
    options: ImageOptions
    sampling: VideoOptions
    conversion: AudioOptions
    # The columns of `sp.datasets.load` that hold media, each with the argument for its kind.
    declared: dict[str, str] = field(default_factory=dict)
    skips: bool = False
    from_hub: frozenset[str] = frozenset()  # The columns whose paths a stranger may have written.

    @classmethod
    def checked(
        cls,
        options: ImageOptions,
        sampling: VideoOptions,
        conversion: AudioOptions,
        root: str | os.PathLike[str] | None,
        **fields: Any,
    ) -> "Decoder":
        """Validate the arguments of `decode`. `fields` are `image`, `mask`, `audio` and `video`."""
        named = {argument: _names(argument, value) for argument, value in fields.items()}
        for one, other in combinations(named, 2):
            if both := sorted({*named[one]} & {*named[other]}):
                raise ValueError(f"{one}= and {other}= both name {both[0]!r}; name it only once")
        if root is None:
            return cls(named, Path(), options, sampling, conversion)
        if is_url(os.fspath(root)):
            raise ValueError(f"root must be a local folder, not {redacted(os.fspath(root))}")
        if not any(named.values()):
            raise ValueError(
                "root= is for fields of paths; name them in image=, mask=, audio= or video="
            )
        return cls(named, Path(root).expanduser().absolute(), options, sampling, conversion)

    def after(self, graph: Stage, skips: bool) -> Decode | RandomDecode:
        """Return the stage that decodes the samples of `graph`."""
        declared = {
            column: kind.lower()
            for source in sources(graph)
            if source.description is not None
            for kind in ("Image", "Audio", "Video")
            for column in source.description.columns_of(kind)
        }
        has_video = bool(self.named["video"]) or "video" in declared.values()
        if self.named["image"] or self.named["mask"] or (self.options.framing and not has_video):
            self.options.require_libraries()
        if self.named["audio"]:
            checks.optional_module("soundfile", "audio")
        if has_video:
            checks.optional_module("av", "video")
        elif self.sampling.frames or self.sampling.frame_step:
            raise ValueError(
                "frames= and frame_step= are for videos; name the field, as in "
                "decode(video='mp4', ...)"
            )
        parents = (_with_file_names(graph),)
        descriptions = (source.description for source in sources(graph))
        from_hub = frozenset(
            column for one in descriptions if one and one.commit for column in one.features
        )
        sample = replace(self, declared=declared, skips=skips, from_hub=from_hub).sample
        draws = {"crop": self.options.is_random, "clip": self.sampling.is_random}
        if random := tuple(filter(draws.get, draws)):
            return RandomDecode(parents, sample, skips, random)
        return Decode(parents, sample, skips)

    def sample(self, item: Any, rng: np.random.Generator | None = None) -> Any:
        """Return a copy of a sample, or of a batch that lists samples, with the fields decoded."""
        if not isinstance(item, list):
            return self._decoded(item, rng)
        kept, failures = [], []
        for sample in item:
            try:
                kept.append(self._decoded(sample, rng))
            except Exception as error:
                if not self.skips or isinstance(error, Decode.never_skipped):
                    raise
                failures.append(Failed(partial(str, f"decode raised {error!r}")))
        return PartlyFailed(failures, kept) if failures else kept

    def _decoded(
        self, sample: Mapping[str, Any], rng: np.random.Generator | None
    ) -> dict[str, Any]:
        self._check_fields(sample)
        options, masks = self.options, self.named["mask"]
        place, crops, decoded = self.sampling.place(rng), options.crops(rng), dict(sample)
        decode = partial(decode_image, exif=options.exif)

        def audio(segment: Segment) -> Any:
            waveform, rate = decode_audio(segment, self.conversion)
            if segment.is_whole:
                check_no_span_beside(sample, waveform.shape[1] / rate)
            return waveform, rate

        def video(segment: Segment) -> Any:
            if segment.is_whole:
                check_no_span_beside(sample)
            return decode_video(segment, self.sampling, place, crops.of_photo)

        codecs: dict[str, Codec] = {
            "image": lambda file: decode(file.read(), options.mode, region_of=crops.of_photo),
            "mask": lambda file: decode(file.read(), "raw", region_of=crops.of_mask, nearest=True),
            "audio": audio,
            "video": video,
        }
        # Masks come last, as they follow their photos.
        for name in sorted(sample, key=masks.__contains__) if masks else sample:
            try:
                decoded[name] = self._decode_field(name, sample[name], codecs)
            except ImportError:
                raise
            except Exception as error:  # each codec has error types of its own
                kind = OffsetBesideError if isinstance(error, OffsetBesideError) else DataError
                raise kind(f"{_describe_field(sample, name)} can't be decoded: {error}") from error
        if not (crops.has_photo or self.named["image"] or masks or self.named["video"]):
            self._check_without_images(sample, decoded)
        if self.conversion.argument and not self.named["audio"]:
            self._check_without_audio(sample, decoded)
        decoded.pop(FILE_KEY, None)
        return decoded

    def _check_fields(self, sample: Any) -> None:
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"decode takes dicts, such as read_tar's, or batches that list them, not a "
                f"{type(sample).__name__}"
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
        pictures = (name for name in sample if self.declared.get(name) in ("image", "video"))
        if any(_is_encoded(sample[name]) for name in pictures):
            return
        if any(sample[name] is None and _extension(name) in _IMAGES for name in left):
            return
        images = [name for name in left if _holds_image(sample[name])]
        if images or len(left) == len(sample):
            raise DataError(
                f"{argument}= has no image to apply to: {_contents(sample)}. Name the field, as in "
                f"decode(image={images[0] if images else '...'!r}, {argument}=...)"
            )

    def _check_without_audio(self, sample: Mapping[str, Any], decoded: dict[str, Any]) -> None:
        """Raise if options for audio were given in vain. A text among clips is no mistake."""
        for name, value in sample.items():
            if self.declared.get(name) == "audio" and _is_encoded(value):
                return
            if _extension(name) in _AUDIO and isinstance(value, bytes | None):
                return
        left = [name for name in sample if decoded[name] is sample[name]]
        clips = [name for name in left if _AUDIO_NAME.search(name) and sample[name] is not None]
        if clips or len(left) == len(sample):
            argument = self.conversion.argument
            raise DataError(
                f"{argument}= has no audio to apply to: {_contents(sample)}. Name the field, as in "
                f"decode(audio={clips[0] if clips else '...'!r}, {argument}=...)"
            )

    def _decode_field(self, name: str, value: Any, codecs: Mapping[str, Codec]) -> Any:
        """Decode one field. A field that is not named and has no known extension is unchanged."""
        for argument, names in self.named.items():
            if name in names:
                return self._decode_named(name, value, argument, codecs)
        if name in self.declared and _is_encoded(value):
            if name in self.from_hub and _has_bare_path(value):
                raise ValueError(
                    "it is only a path, and a data set on the Hub may not choose files of this "
                    f"machine. If you trust its paths, write decode({self.declared[name]}={name!r})"
                )
            return self._decode_named(name, value, self.declared[name], codecs)
        if not isinstance(value, bytes):
            return value
        if (extension := _extension(name)) in _IMAGES or extension in _AUDIO:
            codec = codecs["audio" if extension in _AUDIO else "image"]
            return codec(Segment(_decompress(name, value)))
        implied = _DECODERS.get(extension)
        return value if implied is None else implied(_decompress(name, value))

    def _decode_named(
        self, name: str, value: Any, argument: str, codecs: Mapping[str, Codec]
    ) -> Any:
        """Decode a field that `argument` names: bytes, a path, a dict or a list."""
        if isinstance(value, list):
            return [self._decode_named(name, item, argument, codecs) for item in value]
        segment = Segment.of(value, self.root, timed=argument in ("audio", "video"))
        if segment is None:
            return None
        if isinstance(segment.file, bytes):
            segment = Segment(_decompress(name, segment.file), segment.offset, segment.duration)
        return codecs[argument](segment)


@lru_cache(maxsize=256)
def _extension(name: str) -> str:
    return strip_compression(f".{name}").rpartition(".")[2].lower()


def _is_encoded(value: Any) -> bool:
    """Whether a column of media still holds `{"bytes", "path"}` dicts, or nothing."""
    if isinstance(value, list):
        return all(map(_is_encoded, value))
    if isinstance(value, dict):
        return value.keys() - {"offset", "duration"} == {"bytes", "path"}
    return value is None


def _has_bare_path(value: Any) -> bool:
    """Whether an encoded column of media names a file without holding its bytes."""
    if isinstance(value, list):
        return any(map(_has_bare_path, value))
    return value is not None and value["bytes"] is None and value["path"] is not None


def _holds_image(value: Any) -> bool:
    """Whether `value` is the bytes of an image, or a Hugging Face dict of them."""
    data = value.get("bytes") if isinstance(value, Mapping) else value
    return isinstance(data, bytes) and _IMAGE_START.match(data) is not None


def _contents(sample: Mapping[str, Any]) -> str:
    """Say which fields a sample has, for an error message."""
    subject = f"the sample {sample['__key__']!r}" if "__key__" in sample else "a sample"
    return f"{subject} has only {[name for name in sample if name != FILE_KEY]}"


def _names(argument: str, value: Any) -> tuple[str, ...]:
    """Normalise an argument such as `image=` to a tuple of field names."""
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
