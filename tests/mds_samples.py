"""The samples of `fixtures/mds/`. Run with mosaicml-streaming, this writes that folder again."""

import decimal
import io
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent / "fixtures/mds"
# Each subfolder has one shard of two samples, with this compression and these hashes.
PARTS = {
    "br": ("br:4", ["sha256"]),
    "bz2": ("bz2", ["md5"]),
    "gz": ("gz:1", ["xxh128"]),
    "plain": (None, ["sha1", "xxh64"]),
    "snappy": ("snappy", ["xxh3_64"]),
    "zstd": ("zstd:7", ["blake2s"]),
}
NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
NUMBERS.remove("float8")


def picture(n, mode="RGB"):
    return Image.fromarray(np.arange(n, n + 18, dtype=np.uint8).reshape(2, 3, 3)).convert(mode)


def sample(n):
    """Each column is named after its encoding."""
    picture(n, "L").save(jpeg := io.BytesIO(), "JPEG", optimize=True)
    return {
        "int": n - 3,
        "bytes": bytes(n),
        "str": "é" * n,
        "json": {"n": [n, None, 1 << 70], "far": float("inf") if n % 2 else 0.5},
        "str_int": 10**30 + n,
        "str_float": n / 3,
        "str_decimal": decimal.Decimal(n) / 8,
        **{name: np.dtype(name).type(n if name[0] == "u" else -n) for name in NUMBERS},
        "ndarray": np.full((1, 300 if n == 7 else n + 1), n, NUMBERS[n % len(NUMBERS)]),
        "ndarray:int16": np.arange(-2, n, dtype=np.int16),
        "ndarray:float32:2,3": np.full((2, 3), n, np.float32),
        "pil": picture(n, ("RGB", "L", "RGBA", "1")[n % 4]),
        "png": picture(n),
        "list[pil]": [picture(n, "L")] * (n % 3),
        "list[png]": [picture(n)] * (n % 2),
        "jpeg": picture(n, "L"),
        "list[jpeg]": [picture(n, "L")] * (n == 1),
        "jpeg_array": [jpeg.getvalue()] * (1 + (n == 2)),
        "jpegarray": [jpeg.getvalue()],
        "pkl": {n},
    }


if __name__ == "__main__":
    from streaming.base.format.mds.writer import MDSWriter
    from streaming.base.util import merge_index

    shutil.rmtree(FOLDER, ignore_errors=True)
    columns = {name: name for name in sample(0)}
    for number, (name, (compression, hashes)) in enumerate(PARTS.items()):
        out = str(FOLDER / name)
        with MDSWriter(columns=columns, out=out, compression=compression, hashes=hashes) as writer:
            writer.write(sample(2 * number))
            writer.write(sample(2 * number + 1))
    merge_index([str(FOLDER / name / "index.json") for name in PARTS], str(FOLDER))
