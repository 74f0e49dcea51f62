"""Stores that are read through fsspec: memory, and stand-ins for Azure and S3 Express."""

import zlib

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from storage_helpers import read, settle

import shardpipes as sp
from servers import s3_server
from shardpipes.datapipes.iter import IterableWrapper
from shardpipes.storage import filesystems
from shardpipes.storage.paths import expand
from shardpipes.storage.store import Store


class Azure(MemoryFileSystem):
    """Like Azure, it quotes a file's ETag in `info`, and not in a listing."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("blobs://"))

    def _tagged(self, info, quote):
        if info["type"] == "file":
            return info | {"etag": f"{quote}{zlib.crc32(self.cat_file(info['name']))}{quote}"}
        return info

    def ls(self, path, detail=True, **options):
        return [self._tagged(info, "") for info in super().ls(path)]

    def info(self, path, **options):
        return self._tagged(super().info(path), '"')

    find = fsspec.AbstractFileSystem.find


fsspec.register_implementation("blobs", Azure, clobber=True)


@pytest.fixture
def memory(tmp_path):
    system = fsspec.filesystem("memory")
    system.pipe({f"/{tmp_path.name}/{name}.txt": name.encode() * 4 for name in "ab"})
    yield system
    system.rm(tmp_path.name, recursive=True)


@pytest.mark.parametrize("protocol", ["memory", "blobs"])
@pytest.mark.parametrize("path", ["", "/*.txt", "/{a,b}.txt"])
def test_a_listed_version_equals_the_files_own(memory, tmp_path, monkeypatch, protocol, path):
    monkeypatch.setattr(filesystems, "_TRUSTED_SECONDS", -1)
    url = f"{protocol}://{tmp_path.name}{path}"
    assert list(sp.read_lines(url, cache_limit=0)) == ["aaaa", "bbbb"]
    files = expand(url)
    memory.pipe_file(f"{tmp_path.name}/a.txt", b"cccc")
    with pytest.raises(sp.DataError, match=r"a\.txt: it has changed"):
        read(files[0])


def test_a_change_that_a_prefetch_saw_is_not_forgotten(memory, tmp_path, monkeypatch):
    def cat_file(self, path, start=None, end=None):
        if start:
            memory.pipe_file(path, b"cccc")
        return own(self, path, start, end)

    own = MemoryFileSystem.cat_file
    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    monkeypatch.setattr(filesystems, "_FIRST_BYTES", 2)
    (file,) = expand(f"memory://{tmp_path.name}/a.txt")
    Store().prefetch([file])
    settle()
    with pytest.raises(sp.DataError, match="changed"):
        read(file)


@pytest.mark.exhaustive
def test_s3_express_lists_only_whole_folders(tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("s-0", "s-1", "s-2", "t-0"):
        (tmp_path / "d" / f"{name}.txt").write_text(name)
    with s3_server(tmp_path, "data--use1-az4--x-s3") as s3:
        for pattern in ("d/s-{0..2}.txt", "d/s-*.txt", "d*/s*"):
            pipe = sp.read_lines(f"{s3.url}/{pattern}", storage_options=s3.options)
            assert list(pipe) == ["s-0", "s-1", "s-2"]
        listed = IterableWrapper([f"{s3.url}/d/t-"]).list_files_by_s3()
        assert list(listed) == [f"{s3.url}/d/t-0.txt"]
