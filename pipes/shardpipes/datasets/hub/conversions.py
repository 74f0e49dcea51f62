"""The Hub's automatic copies in Parquet, whose files are `<config>/<split>/0000.parquet`.

They have no card, so `datasets` would join their configs, and take a cut split for a whole one.
"""

import re
from collections.abc import Iterable

from shardpipes.errors import DataError

PATTERN = "*/*/*.parquet"
# A split of more than 10,000 files is spread over folders such as `train-part0`.
_FILE = re.compile(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_PARTIAL = re.compile(r"(?:^|/)partial[-/][^/]+/\d{4}\.parquet$")


def is_conversion(paths: Iterable[str]) -> bool:
    """Whether all `paths` are named as in a conversion."""
    return all(map(_FILE.fullmatch, paths))


def configs_of(paths: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Return the files of a conversion by config and split."""
    configs: dict[str, dict[str, list[str]]] = {}
    for match in filter(None, map(_FILE.fullmatch, paths)):
        split = match[2].removeprefix("partial-")
        configs.setdefault(match[1], {}).setdefault(split, []).append(match[0])
    return configs


def check_whole(name: str, split: str, locations: list[str]) -> None:
    """Raise if the files of `split` are those of a conversion that was cut short."""
    if cut := next(filter(_PARTIAL.search, locations), None):
        raise DataError(
            f"the split {split!r} of {name} is a partial conversion: the Hub copied only its first "
            "5 GB to Parquet. Load the original files, or read that part on purpose with "
            f"sp.read_parquet({cut.rpartition('/')[0]!r})"
        )
