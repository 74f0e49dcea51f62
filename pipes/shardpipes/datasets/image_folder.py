"""`ImageFolder`: a data set of local images, with one folder for each class."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np
from torch import Tensor

from shardpipes.core.graph import sources
from shardpipes.core.stage import Stage
from shardpipes.core.traits import SourceTrait, Traits
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.errors import DataError
from shardpipes.media.crops import Crop
from shardpipes.media.decode import RandomDecode
from shardpipes.media.images import ImageOptions, decode_image
from shardpipes.pipe import Pipe
from shardpipes.sources.files.splits import SPLIT_WORDS
from shardpipes.sources.memory import Indexed
from shardpipes.stages.skipping import Failed, OnError, SkipErrors, skips, warn_skipped
from shardpipes.storage.files import File, data_files, hidden
from shardpipes.storage.local import walk
from shardpipes.storage.urls import redacted

_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_UNREAD_SUFFIXES = (".gif", ".jfif", ".jpe", ".pbm", ".avif", ".heic", ".heif", ".jp2", ".jxl")
# The names of splits' folders, such as "val", "train2017" and "seg_test".
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(set)?(?![a-z])", re.IGNORECASE)


class _Images:
    """A sequence of (image, label), which decodes an image when it is indexed.

    A random crop needs a generator, so the items are then indices, for a later stage to `read`.
    The file names are in one bytes object, which forked workers share without copying it.
    """

    def __init__(
        self,
        folder: str,
        classes: list[str],
        labelled: list[tuple[int, str]],
        options: ImageOptions,
        skips: bool,
    ) -> None:
        self.classes, self.options, self.skips = classes, options, skips
        names = [os.fsencode(name) for _, name in labelled]
        self.folder, self.names = folder, b"".join(names)
        self.offsets = np.cumsum([0, *map(len, names)])
        self.labels = np.array([label for label, _ in labelled])

    @cached_property
    def targets(self) -> list[int]:
        return list(self.labels.tolist())

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """Return an image's path below the folder."""
        return os.fsdecode(self.names[self.offsets[index] : self.offsets[index + 1]])

    def __getitem__(self, index: int) -> tuple[Tensor, int] | Failed | int:
        return index if self.options.is_random else self.read(index)

    def read(
        self, index: int, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, int] | Failed:
        path, options = Path(self.folder, self.name(index)), self.options
        try:
            image = decode_image(
                path.read_bytes(), options.mode, options.exif, options.crops(rng).of_photo
            )
            return image, int(self.labels[index])
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Pillow's formats raise many types of error
            reason = f"can't read the image {path}: {error}"
            if self.skips:
                return Failed(lambda: reason)
            raise DataError(reason) from error


@dataclass(frozen=True, eq=False)
class _Folder(Indexed):
    """The source stage of `ImageFolder`."""

    name = "ImageFolder"

    def own_traits(self) -> Traits:
        return super().own_traits() | {SourceTrait.NAMES_FILES}

    def file_names(self) -> Sequence[str]:
        return [self.data.name(index).replace(os.sep, "/") for index in range(len(self.data))]

    def outline(self) -> str:
        return f"{len(self.data)} images #{hashlib.sha256(self.data.names).hexdigest()[:16]}"

    def fingerprint(self, *, sampled: bool) -> str:
        return self.outline()


class LabelledImages(Pipe[tuple[Tensor, int]]):
    """The pipe that `ImageFolder` returns. Pipes chained on it lack its two properties."""

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return self._images.classes

    @property
    def targets(self) -> list[int]:
        """Every image's label, in source order, whatever the rank and the shuffle."""
        return self._images.targets

    @property
    def _images(self) -> _Images:
        return cast(_Images, cast(_Folder, sources(self._graph)[0]).data)


def ImageFolder(
    path: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    image_size: int | tuple[int, int] | None = None,
    crop: Crop | None = None,
    image_mode: str | None = "RGB",
    exif: bool | None = None,
    on_error: OnError = "raise",
    **options: Unpack[Options],
) -> LabelledImages:
    """The images below `path`, as (tensor of channels x height x width, label).

    A label is the position of the image's top folder in the pipe's `classes`. Its `targets` are all
    images' labels, in source order.

    Args:
        path: A local folder, with a folder for each class.
        classes: The folders' names in the order of their labels, such as the training set's
            `classes`. Some may be absent. By default, the sorted visible folders of `path`.
        image_size: Decode straight to this (height, width), or to a square.
        crop: With `image_size`, keep the "center" or a "random" resized crop, as in `decode`.
        image_mode: "RGB", "RGBA" or "L" for uint8 with those channels; None for the file's
            channels; "raw" for the stored values and dtype.
        exif: Whether to turn images upright, as their EXIF orientation says. By default they are
            turned, except under `image_mode="raw"`.
        on_error: "skip" leaves out unreadable images, with a warning. The pipe then has no `len()`.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for name in ("cat", "dog"):
        ...         pathlib.Path(folder, name).mkdir()
        ...         _ = pathlib.Path(folder, name, "0.pgm").write_bytes(b"P5 4 2 255 " + bytes(8))
        ...     photos = sp.datasets.ImageFolder(folder)
        ...     photos.classes, photos.targets, photos[0][0].shape
        (['cat', 'dog'], [0, 1], torch.Size([3, 2, 4]))
    """
    skipping = skips(on_error)
    image_options = ImageOptions.checked(image_mode, exif, image_size, crop)
    folder = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(folder):
        raise DataError(f"there is no local folder {redacted(os.fspath(path))}")
    if image_options.framing:
        image_options.require_libraries()
    files = list(walk(folder))
    names = _names_below(folder, data_files(files, folder, _SUFFIXES))
    labelled_names = [name for name in names if os.sep in name]
    found = {name.partition(os.sep)[0] for name in labelled_names}
    if classes is not None:
        classes = _given_classes(classes, folder, found)
    else:
        classes = _own_classes(folder, found, names)
        _check_other_splits(folder, classes)
    if len(names) < len(files):
        _check_unread_images(folder, _names_below(folder, files), names, skipping)
    labels = {name: label for label, name in enumerate(classes)}
    labelled = [(labels[name.partition(os.sep)[0]], name) for name in labelled_names]
    labelled.sort(key=lambda image: (image[0], os.path.split(image[1])))
    images = _Images(folder, classes, labelled, image_options, skipping)
    source: Stage = _Folder((), images)
    if image_options.is_random:
        source = RandomDecode((source,), images.read)
    graph = prebuilt(Pipe(source), **options)._graph
    # Skip after sharding, or every worker would decode every image to find the bad ones.
    pipe = LabelledImages(SkipErrors((graph,)) if skipping else graph)
    _ = pipe._runtime.plan  # raises here if an option can't be combined with skipping
    return pipe


def _names_below(folder: str, files: Iterable[File]) -> list[str]:
    return [file.url[len(folder) :].lstrip(os.sep) for file in files]


def _check_unread_images(folder: str, names: list[str], read: list[str], skipping: bool) -> None:
    """Raise if a class has an image with a suffix that is not read, and no converted copy."""
    unread = [name for name in names if os.sep in name and name.lower().endswith(_UNREAD_SUFFIXES)]
    converted = {os.path.splitext(name)[0] for name in read} if unread else set()
    if lost := [name for name in unread if os.path.splitext(name)[0] not in converted]:
        reason = (
            f"{os.path.join(folder, min(lost))} has a suffix that ImageFolder does not read "
            f"(images with such suffixes: {len(lost):,})"
        )
        if not skipping:
            raise DataError(
                f"{reason}. Save each under the same name as .jpg or .png, move them away, or pass "
                "on_error='skip' to leave them out"
            )
        warn_skipped(reason)


def _given_classes(classes: Any, folder: str, found: set[str]) -> list[str]:
    """Validate `classes=`, which must name every folder in which images were `found`."""
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | Set | Mapping)
    names = list(classes) if is_ordered else []
    if not is_ordered or not all(isinstance(name, str) for name in names):
        raise TypeError("classes must be a list of folders' names, in the order of their labels")
    if len(set(names)) < len(names):
        raise ValueError(f"classes has {max(names, key=names.count)!r} more than once")
    if not found:
        raise DataError(f"{folder} has no images in class folders")
    if unknown := found.difference(names):
        raise DataError(
            f"{os.path.join(folder, min(unknown))} has images, but classes= does not name it. Add "
            "it at the end of classes, and filter its label out if you don't want those images"
        )
    return list(map(str, names))


def _own_classes(folder: str, found: set[str], names: list[str]) -> list[str]:
    """Return the sorted class folders, or raise if they may not be the classes that are meant."""
    classes = _subfolders(folder)
    if not classes:
        raise DataError(f"{folder} has no class folders; put the images in one folder per class")
    if splits := _splits_among(classes):
        raise DataError(
            f"{folder} holds the splits {splits}, which would become classes. Give the folder of "
            "one split, or pass classes=[...] if they are classes"
        )
    if empty := set(classes) - found:
        raise DataError(
            f"the class folder {os.path.join(folder, min(empty))} has no images. Remove it, or "
            "pass classes=[...] to say which labels there are"
        )
    # A few are previews or the like. As many as a class has on average may be a class themselves.
    loose = [name for name in names if os.sep not in name]
    if len(loose) >= max(2, (len(names) - len(loose)) / len(classes)):
        raise DataError(
            f"{len(loose)} images in {folder}, such as {loose[0]}, are in no class folder. Move "
            "them into one, or pass classes=[...] to read only the folders"
        )
    return classes


def _splits_among(classes: list[str]) -> list[str]:
    """Return the names that are those of splits, if they are at least half of `classes`.

    They differ only in the split's word and in numbers, unlike "train_station" and "test_tube".
    """
    splits = [name for name in classes if _SPLIT.search(name)]
    plain = {re.sub(r"\d", "", name) for name in splits}
    rests = {_SPLIT.sub("", name) for name in plain}
    return splits if len(rests) < len(plain) and 2 * len(splits) >= len(classes) else []


def _check_other_splits(folder: str, classes: list[str]) -> None:
    """Raise if `folder` is a split whose labels would differ from those of the splits beside it.

    A training split sets the labels. Without one, a split that has more classes does. Splits that
    share no class, as in few-shot learning, have labels of their own.
    """
    parent, own_name = os.path.split(folder)
    if not _SPLIT.search(own_name) or _is_training(own_name):
        return
    paths = [
        os.path.join(parent, name)
        for name in _subfolders(parent)
        if name != own_name and _SPLIT.search(name) and _are_of_one_data_set(name, own_name)
    ]
    splits = {path: names for path in paths if {*(names := _subfolders(path))} & {*classes}}
    leading = [path for path in splits if _is_training(os.path.basename(path))] or [
        path for path in splits if len(splits[path]) >= len(classes)
    ]
    if not leading or any(_agree(splits[path], classes) for path in leading):
        return
    other = leading[0]
    differing = min({*splits[other]} ^ {*classes})
    raise DataError(
        f"{folder} would get other labels than {other}, as only one of them has the class "
        f"{differing!r}. To use the same labels, write\n"
        f"    ImageFolder({folder!r}, classes=ImageFolder({other!r}).classes)\n"
        f"To keep its own, pass classes=[...] with the sorted names of its folders."
    )


def _is_training(name: str) -> bool:
    return any(word[1].lower().startswith("train") for word in _SPLIT.finditer(name))


def _are_of_one_data_set(*names: str) -> bool:
    """Whether splits have the same text before the split's word, and no different words after it.

    So "cats_val" goes with "cats_train", and "val_small" with "train". "val_cats" does not go with
    "train_dogs".
    """
    parts = [_SPLIT.split(name.lower(), maxsplit=1) for name in names]
    endings = {re.sub(r"[\W\d_]", "", part[-1]) for part in parts}
    return len({part[0] for part in parts}) == 1 and len(endings - {""}) <= 1


def _agree(classes: list[str], others: list[str]) -> bool:
    """Whether every label that both lists have means the same in each."""
    return all(one == other for one, other in zip(classes, others, strict=False))


def _subfolders(folder: str) -> list[str]:
    """Return the sorted names of the visible folders in `folder`, or none if it can't be listed."""
    try:
        with os.scandir(folder) as entries:
            return sorted(one.name for one in entries if one.is_dir() and not hidden(one.name))
    except PermissionError:
        return []
