"""Packs: runs of a log's records, compressed, in the form that all the durable stores keep.

docs/internals/format.md has the layout. A pack's checksum is tested before anything is
decompressed, and no pack expands to more than `RUN_BYTES` and its index. Everything here blocks, so
a store calls `make` and `rewritten` off the event loop.
"""

import bisect
import itertools
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from statebus.errors import NewerFormatError, SetupError, StoreError
from statebus.stores._base import Page
from statebus.stores._common import HIGHEST
from statebus.stores._unsealed import Unsealed, joined, sealed

#: A record, after the ``writer`` and the ``commit_id`` of the append that stored it.
Entry = tuple[int, int, bytes]

#: The most that a pack holds. A larger record gets a pack of its own, and is not compressed.
RUN_RECORDS, RUN_BYTES = 500, 4 * 2**20
#: A session with this many loose records is due for packing even if it is not idle.
MANY_RECORDS = 4 * RUN_RECORDS

_VERSION = 1
_PLAIN, _ZLIB, _LZMA = range(3)
#: After the checksum: the version, the compression, how many records, and their size in all.
_HEADER = struct.Struct("<BBHI")
_START = 4 + _HEADER.size
_INDEX_BYTES = 3 * 8
#: zlib looks back only 32 KiB, so it can miss what two records of this size have in common.
_LARGE = 8 * 2**10


class Pack(NamedTuple):
    """The records from seq ``first`` to ``last``."""

    first: int
    last: int
    data: bytes


class DamagedPackError(StoreError):
    def __init__(self, pack: Pack) -> None:
        super().__init__(
            f"The pack of records {pack.first} to {pack.last} is damaged. Restore a backup, or "
            "delete its session."
        )


def make(first: int, entries: Iterable[Entry]) -> list[Pack]:
    """Pack entries whose seqs start at ``first``, into as many packs as the limits ask for."""
    runs: list[list[Entry]] = []
    size = 0
    for entry in entries:
        size += len(entry[2])
        if not runs or len(runs[-1]) == RUN_RECORDS or size > RUN_BYTES:
            runs.append([])
            size = len(entry[2])
        runs[-1].append(entry)
    packs = []
    for run in runs:
        packs.append(Pack(first, first + len(run) - 1, _encode(first, run)))
        first += len(run)
    return packs


class _Unpacked(NamedTuple):
    """Some of a pack's records as ``(seq, record)``, their size, and the pack's whole index."""

    records: Sequence[tuple[int, bytes]]
    size: int
    numbers: Sequence[int]


def _unpack(pack: Pack, low: int, high: int) -> _Unpacked:
    method, count, _ = _header(pack)
    start, stop = max(low - pack.first, 0), max(min(high - pack.first + 1, count), 0)
    body = _Body(pack, method)
    numbers = _index(pack, body, count)
    lengths = numbers[2 * count : 2 * count + stop]
    offsets = [0, *itertools.accumulate([length >> 1 for length in lengths])]
    whole = body.take(offsets[-1]) if start < stop else b""
    parts = [whole[begin:end] for begin, end in itertools.pairwise(offsets[start:])]
    first, size = pack.first + start, len(whole) - offsets[start] if parts else 0
    unsealed = sum(lengths[start:]) - 2 * size  # Each has 1 added to its doubled length.
    records: Sequence[tuple[int, bytes]] = Unsealed.of(first, parts)
    if unsealed < len(parts):
        places = zip(itertools.count(first), parts, lengths[start:])
        records = [(seq, sealed(part, seq) if n & 1 else part) for seq, part, n in places]
    return _Unpacked(records, size + 8 * unsealed, numbers)


def _index(pack: Pack, body: "_Body", count: int) -> Sequence[int]:
    numbers = struct.unpack(f"<{3 * count}q", _interleaved(body.take(_INDEX_BYTES * count)))
    if min(numbers[-count:]) < 0:
        raise DamagedPackError(pack)
    return numbers


def are_ids(numbers: Sequence[int]) -> bool:
    """Say whether a pack can hold these as writers and commit ids."""
    return min(numbers) >= 0 and max(numbers) <= HIGHEST


def _commit(pack: Pack, numbers: Sequence[int], seq: int) -> tuple[int, int]:
    count, stop = len(numbers) // 3, seq - pack.first + 1
    ids = sum(numbers[:stop]), sum(numbers[count : count + stop])
    if not are_ids(ids):
        raise DamagedPackError(pack)
    return ids


def entries(pack: Pack) -> list[Entry]:
    """Return all of a pack's entries, or raise `DamagedPackError`."""
    records, _, numbers = _unpack(pack, pack.first, pack.last)
    count = len(records)
    writers, commits = (list(itertools.accumulate(numbers[n : n + count])) for n in (0, count))
    if not are_ids(writers + commits):
        raise DamagedPackError(pack)
    return list(zip(writers, commits, [record for _, record in records], strict=True))


def commit_of(pack: Pack, seq: int) -> tuple[int, int] | None:
    """Return the writer and commit id of one of a pack's records, or None if it is damaged."""
    try:
        method, count, _ = _header(pack)
        return _commit(pack, _index(pack, _Body(pack, method), count), seq)
    except DamagedPackError:
        return None


def extended(page: Page, pack: Pack, low: int, high: int, room: int) -> tuple[Page, int]:
    """Add the records from seq ``low`` to ``high`` to a page, until they take ``room`` bytes.

    Returns the page and the room that is left. The records of a damaged pack come out empty and
    with no commit id, so that whoever reads the page names the first one that it needs as damaged.
    """
    try:
        records, size, numbers = _unpack(pack, low, high)
        if size >= room:
            sizes = list(itertools.accumulate([len(record) for _, record in records]))
            records = records[: bisect.bisect_left(sizes, room) + 1]
        commit = _commit(pack, numbers, records[-1][0])[1] if records else None
    except DamagedPackError:
        seqs = range(max(low, pack.first), min(high, pack.last, pack.first + RUN_RECORDS - 1) + 1)
        records, size, commit = [(seq, b"") for seq in seqs], 0, None
    if records:
        page = page._replace(records=joined(page.records, records))
        page.commit_last = commit
    return page, room - size


def has_room(pack: Pack) -> bool:
    """Say whether a log's last pack is sound, and small enough to make again with more records."""
    try:
        _, count, size = _header(pack)
    except DamagedPackError:
        return False
    return count < RUN_RECORDS and size < RUN_BYTES // 2


def rewritten(pack: Pack, records: Mapping[int, bytes]) -> list[Pack]:
    """Return what takes the place of a pack in which these records, by seq, replace its own."""
    old = enumerate(entries(pack), pack.first)
    return make(pack.first, [(*entry[:2], records.get(seq, entry[2])) for seq, entry in old])


def _encode(first: int, run: Sequence[Entry]) -> bytes:
    lengths, parts = [], []
    for seq, (_, _, record) in enumerate(run, first):
        # A record's own checksum does not compress, so it is left out if it can be worked out.
        rest = record[8:]
        is_sealed = record == sealed(rest, seq)
        parts.append(rest if is_sealed else record)
        lengths.append(2 * len(parts[-1]) + is_sealed)
    ids = [entry[0] for entry in run], [entry[1] for entry in run]
    steps = [b - a for column in ids for a, b in itertools.pairwise([0, *column])]
    index = struct.pack(f"<{3 * len(run)}q", *steps, *lengths)
    body = b"".join([*(index[n::8] for n in range(8)), *parts])
    size = len(body) - len(index)
    method = _PLAIN
    if size <= RUN_BYTES:
        method, body = _compressed(body, sum(len(part) >= _LARGE for part in parts) > 1)
    data = _HEADER.pack(_VERSION, method, len(run), size) + body
    return _checksum(first, data) + data


def _compressed(body: bytes, has_large: bool) -> tuple[int, bytes]:
    """Choose zlib, which is quicker to read, unless LZMA saves a quarter more."""
    quick = zlib.compress(body, wbits=-15)
    if has_large and (lzma := _lzma()):
        small = lzma.compress(body, lzma.FORMAT_RAW, filters=_filters(lzma, len(body)))
        if len(small) < 0.75 * len(quick):
            return _LZMA, small
    return _ZLIB, quick


def _lzma() -> Any:
    try:
        import lzma
    except ImportError:  # Python can be built without it.
        return None
    return lzma


def _filters(lzma: Any, size: int) -> list[dict[str, int]]:
    return [{"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": max(size, 4096)}]


def _checksum(first: int, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, first & 0xFFFFFFFF).to_bytes(4, "little")


def _header(pack: Pack) -> tuple[int, int, int]:
    """Check a pack, and return its compression, and the number and the size of its records."""
    data = pack.data
    is_whole = len(data) >= _START and type(pack.first) is type(pack.last) is int
    if not is_whole or data[:4] != _checksum(pack.first, memoryview(data)[4:]):
        raise DamagedPackError(pack)
    version, method, count, size = _HEADER.unpack_from(data, 4)
    if version != _VERSION or method > _LZMA:
        raise NewerFormatError(
            f"Records {pack.first} to {pack.last} were packed by a newer statebus. Upgrade "
            "statebus to read them."
        )
    is_bounded = 0 < count <= RUN_RECORDS and (method == _PLAIN or size <= RUN_BYTES)
    if count != pack.last - pack.first + 1 or not is_bounded:
        raise DamagedPackError(pack)
    return method, count, size


def _interleaved(planes: bytes) -> bytearray:
    """Return 8-byte numbers that were stored as all their first bytes, all their second, etc."""
    numbers, count = bytearray(len(planes)), len(planes) // 8
    for n in range(8):
        numbers[n::8] = planes[n * count : (n + 1) * count]
    return numbers


class _Body:
    """A pack's index and records, which are decompressed only as far as they are taken."""

    def __init__(self, pack: Pack, method: int) -> None:
        _, _, count, size = _HEADER.unpack_from(pack.data, 4)
        self._pack = pack
        self._left = _INDEX_BYTES * count + size
        self._input: bytes | memoryview = memoryview(pack.data)[_START:]
        self._stream: Any = None
        self._errors: tuple[type[Exception], ...] = (zlib.error, EOFError)
        if method == _ZLIB:
            self._stream = zlib.decompressobj(-15)
        elif method == _LZMA:
            if not (lzma := _lzma()):
                raise SetupError(
                    f"Records {pack.first} to {pack.last} are packed with LZMA, and this Python "
                    "was built without its lzma module. Use one that has it."
                )
            self._stream = lzma.LZMADecompressor(lzma.FORMAT_RAW, None, _filters(lzma, self._left))
            self._errors += (lzma.LZMAError,)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self._left:
            raise DamagedPackError(self._pack)
        self._left -= size
        if self._stream is None or not size:  # To zlib, a size of 0 means no limit.
            taken, self._input = bytes(self._input[:size]), self._input[size:]
        else:
            try:
                taken = self._stream.decompress(self._input, size)
            except self._errors:
                raise DamagedPackError(self._pack) from None
            self._input = getattr(self._stream, "unconsumed_tail", b"")  # LZMA keeps its own.
        if len(taken) != size:
            raise DamagedPackError(self._pack)
        return taken
