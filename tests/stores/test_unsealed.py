"""A page that comes out of a pack is a list of records to whoever looks at it."""

import copy
import pickle

import pytest

from statebus import StateBus
from statebus.errors import CorruptLogError
from statebus.stores.sqlite import SQLiteStore

pytestmark = pytest.mark.anyio


@pytest.fixture
async def packed(tmp_path):
    """A store whose one session has 700 packed records, and those records as they were."""
    async with StateBus(tmp_path / "s.db") as bus:
        await bus.session("s").update(lambda s: [s.set_variable(f"v{n}", n) for n in range(700)])
    async with SQLiteStore(tmp_path / "s.db") as store:
        before = (await store.read("s", 0, 700)).records
        assert await store.pack(0, 1) == 1
        yield store, before


@pytest.mark.parametrize(
    "look",
    [
        list,
        len,
        repr,
        copy.copy,
        copy.deepcopy,
        lambda records: pickle.loads(pickle.dumps(records)),
        lambda records: (records[0], records[-1], records[250]),
        lambda records: records[3:9],
        lambda records: list(reversed(records)),
        lambda records: records + [(0, b"")],  # noqa: RUF005
        lambda records: (records.pop(0), records[0], len(records)),
    ],
)
async def test_records_across_two_packs_act_as_the_list_that_they_were(packed, look):
    store, before = packed
    assert look((await store.read("s", 300, 300)).records) == look(before[300:600])


async def test_a_subclass_that_changes_a_page_in_place_is_heeded(packed, tmp_path):
    class Spoiling(SQLiteStore):
        async def read(self, session_id, after, limit):
            page = await super().read(session_id, after, limit)
            page.records[4] = (5, b"spoilt")
            return page

    async with StateBus(Spoiling(tmp_path / "s.db")) as bus:
        with pytest.raises(CorruptLogError, match="record 5 is damaged"):
            await bus.session("s").snapshot()
