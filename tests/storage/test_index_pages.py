"""HTTP folders and globs, which are read off the server's index pages."""

from pathlib import Path

import pytest

import shardpipes as sp
from servers import _Handler, http_server
from shardpipes.storage.paths import expand

NAMES = ("a.txt", "b 2.txt", "é.txt", ".h/x.txt", "s/1.txt", "s/2.txt", "s/t/3.txt", "u v/1.txt")


@pytest.fixture
def tree(tmp_path):
    for name in NAMES:
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text(name, "utf-8")
    return tmp_path


@pytest.mark.parametrize(
    "pattern",
    ["", "*", "*/", "**", "*.txt", "**/*.txt", "*/1.txt", "s/**/[13].txt", "*2*", "u v/*", "é*"],
)
def test_a_glob_matches_what_it_would_on_disk(tree, pattern):
    with http_server(tree) as server:
        remote = list(sp.read_lines(f"{server.url}/d/{pattern}"))
    assert sorted(remote) == sorted(sp.read_lines(f"{tree}/d/{pattern}"))


def test_only_folders_that_could_match_are_asked_for(tree):
    with http_server(tree) as server:
        assert len(expand(f"{server.url}/d/u%20*/*.txt")) == 1
        assert [path for verb, path in server.requests if verb == "GET"] == ["/d/", "/d/u v/"]


def test_the_ways_to_write_a_link(tree):
    with http_server(tree) as server:
        host = server.url.partition("//")[2]
        (tree / "d/index.html").write_text(
            f"""<a href="../">up</a> <a href="?C=N&amp;O=D">sort</a> <a href="#top">top</a>
            <a href="/other.txt">out</a> <a href="mailto:me">me</a> <a href="http://[">bad</a>
            <A class=x HREF='./a.txt'>a</A> <a href=/d/b%202.txt>b</a> <a href="gone/">dead</a>
            <a href="https://{host}/d/s/t/">t</a> {server.url}/d/s/1.txt <a href="./">self</a>
            <a href="%2E%2E/">up</a>"""
        )
        lines = list(sp.read_lines(f"{server.url}/d/"))
    assert lines == ["a.txt", "b 2.txt", "s/1.txt", "s/t/3.txt"]


def test_credentials_do_not_follow_a_folder_to_another_origin(tree):
    class Moved(_Handler):
        def _serve(self, served, path):
            self._start(302, {"Content-Length": 0, "Location": f"{other.url}/d{self.path}"})

    with http_server(tree) as other, http_server(tree, Moved) as server:
        url = server.url.replace("//", "//me:hunter2@")
        pipe = sp.read_lines(f"{url}/s/*.txt", storage_options={"headers": {"X-Api-Key": "1"}})
        assert list(pipe) == ["s/1.txt", "s/2.txt"]
    assert all({"X-Api-Key", "Authorization"} <= sent.keys() for sent in server.headers)
    assert not any({"X-Api-Key", "Authorization"} & sent.keys() for sent in other.headers)


def test_a_page_that_is_cut_off_is_read_again(tree):
    page = Path(tree, "d/s/page")
    page.write_text('<a href="1.txt">' + " " * 100 + '<a href="2.txt">')

    class Paged(_Handler):
        def _serve(self, served, path):
            return super()._serve(served, page if path.is_dir() else path)

    with http_server(tree, Paged, cut_off=1) as server:
        assert len(expand(f"{server.url}/d/s/*.txt")) == 2


def test_a_closed_folder_is_an_error_unless_it_is_hidden(tree):
    with http_server(tree, failure=403, failures=100, failing="/.h/") as server:
        assert len(expand(f"{server.url}/d/")) == len(NAMES) - 1
        server.failing = "/t/"
        with pytest.raises(sp.DataError, match="d/s/t/: HTTP Error 403"):
            expand(f"{server.url}/d/")
