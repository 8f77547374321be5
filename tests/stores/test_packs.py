import random
import struct
import sys
import tracemalloc
import zlib

import pytest

from statebus._model.records import seal
from statebus.errors import NewerFormatError, SetupError
from statebus.stores import Page, _packs
from statebus.stores._packs import RUN_BYTES, DamagedPackError, Pack


def versions(count, size=50_000):
    rng = random.Random(1)
    value = bytearray(rng.randbytes(size // 2).hex().encode())
    for n in range(count):
        for _ in range(3):
            value[rng.randrange(size)] = rng.choice(b"xyz")
        yield 7, n, bytes(value)


def forged(version, method, count, size, body):
    data = struct.pack("<BBHI", version, method, count, size) + body
    return Pack(1, count, zlib.crc32(data, 1).to_bytes(4, "little") + data)


def read(packs, low, high):
    """Return the records of a page, and the commit of its last."""
    page = Page("log", high, [])
    for pack in packs:
        page, _ = _packs.extended(page, pack, low, high, 2**40)
    return page.records, page.commit_last


@pytest.mark.parametrize("first", [1, 2**32 - 3, 2**52])
def test_any_entries_come_back_whole_or_in_part(first):
    rng = random.Random(first)
    sent = [
        (
            rng.choice([0, 2**47]),
            rng.randrange(2**47),
            rng.choice([b"", seal(["x", n], first + n), seal([], 0), rng.randbytes(n % 20)]),
        )
        for n in range(1100)
    ]
    packs = _packs.make(first, sent)
    assert [pack.last - pack.first + 1 for pack in packs] == [500, 500, 100]
    assert [_packs.has_room(pack) for pack in packs] == [False, False, True]
    assert [entry for pack in packs for entry in _packs.entries(pack)] == sent
    for low, high in [(0, 0), (3, 2), (499, 500), (20, 1050), (1099, 5000)]:
        wanted = range(low, min(high + 1, 1100))
        records, commit = read(packs, first + low, first + high)
        assert records == [(first + n, sent[n][2]) for n in wanted]
        assert commit == (sent[wanted[-1]][1] if wanted else None)
    assert _packs.commit_of(packs[1], first + 507) == sent[507][:2]


def test_a_large_value_with_small_changes_packs_to_a_small_fraction():
    sent = list(versions(100))
    packs = _packs.make(1, sent)
    assert sum(len(pack.data) for pack in packs) < 100 * 50_000 / 50
    assert [entry for pack in packs for entry in _packs.entries(pack)] == sent


def test_without_lzma_zlib_packs_and_an_lzma_pack_is_explained(monkeypatch):
    sent = list(versions(3))
    [pack] = _packs.make(1, sent)
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert _packs.entries(*_packs.make(1, sent)) == sent
    with pytest.raises(SetupError, match="without its lzma module"):
        read([pack], 1, 3)


def test_a_record_over_the_limit_gets_a_pack_of_its_own():
    [pack] = _packs.make(1, [(1, n, b"small") for n in range(3)])
    large = b"x" * (RUN_BYTES + 1)
    packs = _packs.rewritten(pack, {2: large, 9: b"elsewhere"})
    assert [_packs.entries(one) for one in packs] == [
        [(1, n, record)] for n, record in enumerate([b"small", large, b"small"])
    ]


def test_every_flipped_bit_cut_and_move_is_damage():
    [pack] = _packs.make(5, [(1, 2, b"one"), (1, 3, b"two")])
    data = pack.data
    spoiled = [data[:n] for n in range(len(data))]
    spoiled += [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(len(data))]
    for bad in [*(Pack(5, 6, one) for one in spoiled), Pack(4, 5, data), Pack(5, 7, data)]:
        assert read([bad], 5, 5) == ([(5, b"")], None)
        assert _packs.commit_of(bad, 5) is None and not _packs.has_room(bad)
        with pytest.raises(DamagedPackError, match=f"records {bad.first} to {bad.last}"):
            _packs.rewritten(bad, {})


@pytest.mark.parametrize("claimed", [10, 2**26])
def test_a_pack_never_expands_past_the_limit(claimed):
    index = struct.pack("<3q", 0, 0, 2 * 2**26)
    body = zlib.compress(b"".join(index[n::8] for n in range(8)) + bytes(2**26), 1, -15)
    pack = forged(1, 1, 1, claimed, body)
    tracemalloc.start()
    try:
        assert read([pack], 1, 1) == ([(1, b"")], None)
        assert tracemalloc.get_traced_memory()[1] < RUN_BYTES
    finally:
        tracemalloc.stop()


def test_a_pack_of_a_newer_version_is_refused():
    with pytest.raises(NewerFormatError, match="newer statebus"):
        read([forged(2, 1, 1, 0, b"")], 1, 1)
