"""The function `sp.datasets.LeRobot`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack, cast

from shardpipes import checks
from shardpipes.core.graph import rewrite, sources, walk
from shardpipes.core.recipes import with_recipe
from shardpipes.core.stage import Source
from shardpipes.datasets.hub.description import Description
from shardpipes.datasets.hub.load import checked_folder
from shardpipes.datasets.hub.pinning import pinned_commit
from shardpipes.datasets.lerobot import metadata
from shardpipes.datasets.lerobot.frames import Frames, WindowKey, root_of
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.errors import DataError
from shardpipes.media.crops import Crop
from shardpipes.media.decode import Decode, RandomDecode
from shardpipes.media.images import ImageOptions
from shardpipes.pipe import Pipe
from shardpipes.readers import read_parquet
from shardpipes.stages.windows.offsets import checked_offsets
from shardpipes.storage.hub.api import NoRevisionError
from shardpipes.storage.hub.trees import Tree

_TAG = "v3.0"


class RobotFrames(Pipe[dict[str, Any]]):
    """The pipe that `LeRobot` returns. Pipes chained on it lack its two properties."""

    @property
    def info(self) -> dict[str, Any]:
        """The content of meta/info.json, with "fps" and "features"."""
        return metadata.read_json(root_of(sources(self._graph)[0]), "info.json", dict)

    @property
    def stats(self) -> dict[str, Any]:
        """The content of meta/stats.json, with each feature's "mean", "std", "min" and "max"."""
        return metadata.read_json(root_of(sources(self._graph)[0]), "stats.json", dict)

    def random_split(
        self,
        weights: Sequence[float] | Mapping[Any, float],
        seed: int,
        *,
        key: Literal["record", "place"] | Callable[[dict[str, Any]], Any] | None = None,
    ) -> list[Pipe[dict[str, Any]]]:
        """Subsets of whole episodes. A function as `key` gets a sample without its cameras.

        So each subset decodes only its own frames.
        """
        if not callable(key):
            return super().random_split(weights, seed, key=key)
        [decode] = (one for one in walk(self._graph) if isinstance(one, Decode | RandomDecode))
        rows = rewrite(self._graph, stop=lambda one: one.parent if one is decode else None)
        own = WindowKey(key, cast(Frames, decode.fn))
        subsets = Pipe[Any](rows).random_split(weights, seed, key=own)
        return [self._then(decode.on(subset._graph)) for subset in subsets]


def LeRobot(
    name: str | os.PathLike[str],
    *,
    windows: Mapping[str, Iterable[int]] | None = None,
    revision: str | None = None,
    cameras: Sequence[str] | None = None,
    image_size: int | tuple[int, int] | None = None,
    crop: Crop | None = None,
    **options: Unpack[Options],
) -> RobotFrames:
    """The frames of a LeRobot v3 data set, each a dict of its features and its "task" as text.

    A camera gives uint8 of channels x height x width. `random_split` keeps episodes whole.

    Args:
        name: "owner/name" on the Hub, or a local folder.
        windows: For some features or cameras, the frames to stack, counted from the frame itself.
            One outside the episode repeats its edge, and is true in `<feature>_is_pad`.
        revision: A branch, tag or commit on the Hub. By default, the tag "v3.0".
        cameras: The cameras to read. By default, all.
        image_size: Decode straight to this (height, width), or to a square.
        crop: With `image_size`, keep the "center" or a "random" resized crop, as in `decode`.
        **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

    Examples:
        >>> def chunks(name):
        ...     return sp.datasets.LeRobot(name, windows={"action": range(50)}, shuffle=True)
    """
    offsets = {} if windows is None or windows == {} else checked_offsets(windows, "windows")
    image_options = ImageOptions.checked(None, False, image_size, crop)
    if not (cameras is None or isinstance(cameras, list | tuple)):
        raise TypeError(f"cameras must be a list of names, not {cameras!r}")
    folder = checked_folder(name, revision)
    revision = None if folder else revision or _TAG
    source = cast(Source, with_recipe(_table, folder or os.fspath(name), revision, cameras))
    features = _features(root_of(source), cameras)
    for field in offsets:
        checks.choice("a name in windows", field, features)
    chosen = {field: feature for field, feature in features.items() if feature.is_camera}
    for field, camera in chosen.items():
        checks.optional_module("av" if camera.dtype == "video" else "PIL.Image", camera.dtype)
        if camera.dtype == "image":
            image_options.require_libraries()
        elif camera.is_depth:
            raise DataError(
                f"{field!r} is a video of depths, which can't be decoded; name the others in "
                "cameras="
            )
    frames = Frames(source, chosen, offsets, image_options)
    rows = Pipe[Any](source).windows(frames.offsets, within="episode_index")._graph
    decoded = (RandomDecode if image_options.is_random else Decode)((rows,), frames)
    return RobotFrames(prebuilt(Pipe[Any](decoded), **options)._graph)


def _table(name: str, revision: str | None, cameras: Sequence[str] | None) -> Source:
    """Return the source of the table of frames. A folder has no `revision`."""
    try:
        commit = revision and pinned_commit(name, revision)
    except NoRevisionError:
        if revision != _TAG:
            raise
        raise DataError(
            f"{name} has no tag {_TAG!r}. If it is in format v3, pass revision='main'. If it is "
            f"in format v2, it can't be read. {metadata.CONVERT}"
        ) from None
    description = Description(name, commit, "default", ["default"], "parquet", {}, {}, {})
    if commit:
        Tree(description.root, {}).below()  # One listing then serves for all of its folders.
    features = _features(description.root, cameras)
    columns = [field for field, feature in features.items() if feature.dtype != "video"]
    table = read_parquet(f"{description.root}/data", columns=columns, partitioning=None)
    return replace(sources(table._graph)[0], description=description)


def _features(root: str, cameras: Sequence[str] | None) -> dict[str, metadata.Feature]:
    """Return the features to read, which are all but the cameras that `cameras` leaves out."""
    features = metadata.read_info(root).features
    every = [name for name, feature in features.items() if feature.is_camera]
    for name in cameras or ():
        checks.choice("a name in cameras", name, every)
    unread = () if cameras is None else {*every} - {*cameras}
    return {name: feature for name, feature in features.items() if name not in unread}
