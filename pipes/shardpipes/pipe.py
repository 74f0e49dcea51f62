"""`Pipe` and its chain methods."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from torch.utils.data import default_collate

from shardpipes import checks
from shardpipes.loading.driver import Driver
from shardpipes.loading.hooks import TorchPipe
from shardpipes.loading.stateful import PipeDataset
from shardpipes.order.steps import Remainder
from shardpipes.plan import rules, switching
from shardpipes.plan.explain import explain
from shardpipes.sources.decode import Decode, decode_sample, naming_files
from shardpipes.stages.base import Stage
from shardpipes.stages.batch import Batch, Collate
from shardpipes.stages.elementwise import Filter, Map
from shardpipes.stages.ranks import Distribution, Ranks
from shardpipes.stages.run import SplitBy
from shardpipes.stages.shard import Shard, Sharding
from shardpipes.stages.shuffle import Algorithm, LocalShuffle, Shuffle
from shardpipes.stages.skipping import OnError, Skip, skips

if TYPE_CHECKING:
    from torchdata.nodes import BaseNode

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class Pipe(TorchPipe[T_co]):
    """A description of a data set. Chaining returns a new pipe and leaves this one unchanged.

    Start one with `sp.source`, `sp.from_arrays`, a reader, or a factory in `sp.datasets`.
    """

    @property
    def _graph(self) -> Stage:
        return self._driver.graph

    def _then(self, stage: Stage) -> "Pipe[Any]":
        pipe: Pipe[Any] = Pipe(stage, self._driver.epochs.named)
        _ = pipe._driver.plan  # a chain that can't be planned fails here, where it is written
        return pipe

    def shuffle(
        self,
        *,
        buffer_size: int | None = None,
        algo: Algorithm = "auto",
        block_size: int | None = None,
        lanes: int | None = None,
        seed: int | None = None,
    ) -> "Pipe[T_co]":
        """Give the whole data set a new order in each epoch, agreed by all ranks and workers.

        `algo="auto"` is a full permutation for indexed data, `"py1b"` for other files and a
        buffer for streams. `buffer_size` selects the buffer, and `block_size` selects `"py1b"`.
        A fixed number of `lanes` makes the order of a block shuffle the same on any layout.

        >>> list(sp.source(range(6)).shuffle(seed=1))
        [5, 2, 3, 1, 0, 4]
        """
        stage = Shuffle.checked(self._graph, algo, buffer_size, block_size, lanes, seed)
        return self._then(rules.add_shuffle(stage))

    def sharding_filter(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        remainder: Remainder = "keep",
        by: SplitBy = "auto",
        distribution: Distribution | None = None,
    ) -> "Pipe[T_co]":
        """Give each worker of each rank its own share.

        The rank is `rank` of `world_size`, else this process's in `group` (a process group or a
        1-D `DeviceMesh`), else in the default group, else torchrun's. `remainder="pad"` or
        `"drop"` levels the ranks. `by` splits by `"file"` or by `"sample"`.

        >>> list(sp.source(range(7)).sharding_filter(rank=1, world_size=3))
        [1, 4]
        """
        options = Sharding(Ranks.checked(rank, world_size, group), remainder, by, distribution)
        return self._then(rules.add_shard(Shard((self._graph,), options)))

    def local_shuffle(self, buffer_size: int) -> "Pipe[T_co]":
        """Mix each consumer's own share through a buffer, after the shard."""
        size = checks.integer("buffer_size", buffer_size)
        return self._then(LocalShuffle((self._graph,), "buffer", size))

    def batch(self, batch_size: int, drop_last: bool = False) -> "Pipe[list[T_co]]":
        """Yield lists. After the shard of a counted pipe, all ranks get equally many.

        >>> list(sp.source(range(5)).batch(2))
        [[0, 1], [2, 3], [4]]
        """
        size = checks.integer("batch_size", batch_size)
        return self._then(Batch((self._graph,), size, checks.flag("drop_last", drop_last)))

    def collate(self, collate_fn: Callable[[T_co], Any] | None = None) -> "Pipe[Any]":
        """Turn each batch into tensors, by default as torch's `default_collate` does.

        >>> list(sp.source(range(3)).batch(2).collate())
        [tensor([0, 1]), tensor([2])]
        """
        fn: Any = default_collate if collate_fn is None else collate_fn
        return self._then(Collate((self._graph,), checks.function("collate_fn", fn)))

    def map(self, fn: Callable[[T_co], U]) -> "Pipe[U]":
        """Yield `fn(item)`. It runs only on a consumer's own samples, so it must keep no state."""
        return self._then(Map((self._graph,), checks.function("fn", fn)))

    def filter(self, fn: Callable[[T_co], Any]) -> "Pipe[T_co]":
        """Keep the items for which `fn` is true. The pipe is then no longer counted."""
        return self._then(Filter((self._graph,), checks.function("fn", fn)))

    def decode(
        self, *, image_mode: str | None = None, on_error: OnError = "raise"
    ) -> "Pipe[dict[str, Any]]":
        """Decode the members of `read_tar`'s samples by extension. Others, pickles too, stay bytes.

        Images become uint8 CHW tensors, with the file's channels unless `image_mode` is "RGB",
        "RGBA" or "L". `json`, `txt`, `cls` and `npy` become values, and `wav` and `flac` become
        (waveform, sample rate).
        """
        mode = checks.choice("image_mode", image_mode, (None, "L", "RGB", "RGBA"))
        stage = Decode((naming_files(self._graph),), partial(decode_sample, mode), skips(on_error))
        return self._then(Skip((stage,)) if stage.skips else stage)

    def unsharded(self) -> "Pipe[T_co]":
        """The whole data set on this rank, for building a vocabulary or statistics."""
        return self._then(switching.unsharded(self._graph))

    def set_shuffle(self, enabled: bool = True) -> Self:
        """Switch this pipe's shuffles, and return it. Switching on adds one if there is none."""
        self._driver.set_shuffle(checks.flag("enabled", enabled))
        return self

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass. Counting goes on from there."""
        self._driver.epochs.name(checks.integer("epoch", epoch, 0))

    def explain(self) -> str:
        """Say how the pipe runs, which promises it keeps, and what costs it the others."""
        return explain(self._driver.plan, self._driver.world())

    def as_dataset(self) -> PipeDataset[T_co]:
        """A plain `IterableDataset` with `state_dict` and `set_epoch`, for `StatefulDataLoader`."""
        return PipeDataset(Driver(self._graph, self._driver.epochs.named))

    def as_node(self) -> "BaseNode[T_co]":
        """A `torchdata.nodes` node that resumes exactly."""
        from shardpipes.loading.node import PipeNode

        return PipeNode(self.as_dataset())
