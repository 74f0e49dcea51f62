"""Making a data set's public function, such as `IMDB`, from its entry in the catalogue."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, Unpack, cast, overload

from shardpipes import checks
from shardpipes.datasets.catalogue import CATALOGUE
from shardpipes.datasets.download import Root, folder_for
from shardpipes.datasets.prebuilt import Options, prebuilt
from shardpipes.datasets.published import Published
from shardpipes.datasets.split import DatasetSplit
from shardpipes.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)

_DOCSTRING = """Items of {entry.item}, shuffle and shard included.

Splits: {counts}. Credit: {entry.citation}. Licence: {entry.licence}.

Args:
    root: Downloads go to `<root>/datasets/`. By default they go to the cache.
    split: A name gives a pipe, and a tuple of names a tuple of pipes. By default all.
    **options: `shuffle` (off by default), `seed`, and the arguments of `sharding_filter`.

Examples:
    >>> pipe = sp.datasets.{name}(split="{first}", shuffle=True)  # downloads when first read
"""


class Factory(Protocol[T_co]):
    """A data set's function. `split` as a name gives a pipe; as a tuple, a tuple of pipes."""

    @overload
    def __call__(self, root: Root, split: str, **options: Unpack[Options]) -> Pipe[T_co]: ...
    @overload
    def __call__(self, *, split: str, **options: Unpack[Options]) -> Pipe[T_co]: ...
    @overload
    def __call__(
        self, root: Root = None, split: tuple[str, ...] = ..., **options: Unpack[Options]
    ) -> tuple[Pipe[T_co], ...]: ...


def factory(name: str) -> Factory[Any]:
    """Return the function of the data set `name`, with a generated docstring."""
    entry = CATALOGUE[name]
    all_splits = tuple(entry.splits)

    def make(root: Root = None, split: str | tuple[str, ...] = all_splits, **options: Any) -> Any:
        return pipes(name, root, split, options)  # type: ignore[arg-type]

    counts = ", ".join(f"{split} {count:,}" for split, count in entry.splits.items())
    make.__name__ = make.__qualname__ = name
    make.__module__ = __package__
    make.__doc__ = _DOCSTRING.format(name=name, entry=entry, counts=counts, first=all_splits[0])
    return cast(Factory[Any], make)


def pipes(
    name: str,
    root: Root,
    split: str | Sequence[str],
    options: Options,
    languages: tuple[str, ...] = (),
    evaluation_sets: dict[str, str] | None = None,
) -> Any:
    """Return the pipe of one split, or a tuple of pipes for several."""
    entry = CATALOGUE[name]
    if isinstance(root, str) and root in entry.splits and not isinstance(split, str):
        raise ValueError(f"the first argument is root, a folder; write {name}(split={root!r})")
    folder = folder_for(name, root)

    def pipe(split_name: str) -> Pipe[Any]:
        checks.choice(f"{name}'s split", split_name, entry.splits)
        evaluation_set = (evaluation_sets or {}).get(split_name, "")
        dataset_split = DatasetSplit(name, split_name, entry, folder, languages, evaluation_set)
        return prebuilt(Pipe(Published((), dataset_split)), **options)

    return tuple(map(pipe, split)) if split and isinstance(split, tuple | list) else pipe(split)  # type: ignore[arg-type]
