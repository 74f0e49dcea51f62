"""`ImageFolder`: a data set of local images, with one folder for each class."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Unpack, cast

import numpy as np
from torch import Tensor

from shardpipes.core.graph import sources
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.errors import DataError, warn
from shardpipes.media.codecs import decode_image
from shardpipes.pipe import Pipe
from shardpipes.sources.memory import Indexed
from shardpipes.stages.skipping import Failed, OnError, SkipErrors, skips
from shardpipes.storage.files import data_files, hidden
from shardpipes.storage.local import walk
from shardpipes.storage.urls import redacted

_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class _Images:
    """A sequence of (image, label), which decodes an image when it is indexed.

    The file names are in one bytes object, which forked workers share without copying it.
    """

    def __init__(
        self, folder: str, classes: list[str], labelled: list[tuple[int, str]], skips: bool
    ) -> None:
        self.classes, self.skips = classes, skips
        names = [os.fsencode(name) for _, name in labelled]
        self.folder, self.names = folder, b"".join(names)
        self.offsets = np.cumsum([0, *map(len, names)])
        self.labels = np.array([label for label, _ in labelled])

    @cached_property
    def targets(self) -> list[int]:
        return list(self.labels.tolist())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int] | Failed:
        name = os.fsdecode(self.names[self.offsets[index] : self.offsets[index + 1]])
        path = Path(self.folder, name)
        try:
            return decode_image(path.read_bytes(), "RGB"), int(self.labels[index])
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
    path: str | os.PathLike[str], *, on_error: OnError = "raise", **options: Unpack[Options]
) -> LabelledImages:
    """The images below `path`, as (uint8 RGB tensor, label).

    A label is the position of the image's top folder among the sorted visible folders of `path`.
    The pipe's `classes` are those folders' names, and its `targets` are all images' labels, in
    source order.

    Args:
        path: A local folder, with a folder for each class.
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
    folder = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(folder):
        raise DataError(f"there is no local folder {redacted(os.fspath(path))}")
    names = [
        file.url[len(folder) :].lstrip(os.sep)
        for file in data_files(walk(folder), folder, _SUFFIXES)
    ]
    classes = sorted(
        entry.name for entry in os.scandir(folder) if entry.is_dir() and not hidden(entry.name)
    )
    if not classes:
        raise DataError(f"{folder} has no class folders; put the images in one folder per class")
    labels = {name: label for label, name in enumerate(classes)}
    labelled = [(labels[name.partition(os.sep)[0]], name) for name in names if os.sep in name]
    if empty := set(labels.values()) - {label for label, _ in labelled}:
        raise DataError(
            f"the class folder {os.path.join(folder, classes[min(empty)])} has no images"
        )
    if loose := len(names) - len(labelled):
        warn(f"{loose} images in {folder} are in no class folder, and are left out")
    labelled.sort(key=lambda image: (image[0], os.path.split(image[1])))
    source = _Folder((), _Images(folder, classes, labelled, skipping))
    graph = prebuilt(Pipe(source), **options)._graph
    # Skip after sharding, or every worker would decode every image to find the bad ones.
    pipe = LabelledImages(SkipErrors((graph,)) if skipping else graph)
    _ = pipe._runtime.plan  # raises here if an option can't be combined with skipping
    return pipe
