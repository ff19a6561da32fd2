import errno
from pathlib import Path

import pytest

from rushlight.core.memos import memo, memo_folder
from tests.support.cli import cli

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize("result", [b"", b"result"])
def test_a_result_is_made_once_for_each_key(result):
    assert [memo("a", lambda: result), memo("b", lambda: b"other"), memo("a", pytest.fail)] == [
        result,
        b"other",
        result,
    ]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_one_is_made_again(damage):
    memo("key", lambda: b"first")
    [file] = memo_folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert memo("key", lambda: b"second") == b"second"


def test_nothing_is_made_where_it_cannot_be_kept(empty_cache, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    empty_cache.write_text("a file, where a folder should be")
    assert memo("key", pytest.fail) is None
    monkeypatch.delenv("RUSHLIGHT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", homeless)
    assert memo("key", pytest.fail) is None


def test_a_result_is_given_even_if_the_disk_then_fills(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    assert memo("key", lambda: b"result") == b"result"


def test_neither_a_failure_nor_clearing_the_cache_leaves_a_file():
    with pytest.raises(ZeroDivisionError):
        memo("key", lambda: 1 / 0)
    assert list(memo_folder().iterdir()) == []
    memo("key", bytes)
    cli("cache", "clear")
    assert not memo_folder().exists()
