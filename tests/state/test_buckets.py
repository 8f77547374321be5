import enum
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import attrs
import pytest

from statebus import AppState, Bucket, StateBus
from statebus.errors import InvalidValueError, NewerFormatError


class Size(enum.Enum):
    LARGE = "large"


@attrs.define
class Item:
    price: Decimal
    size: Size
    code: int | str = 0


@dataclass
class Cart:
    items: list[Item] = field(default_factory=list)
    tags: set[str] = field(default_factory=set)
    paid_at: datetime | None = None
    due: date | None = None
    owner: UUID | None = None
    picture: bytes = b""
    connection: object = None


CART = Bucket("cart", Cart, omit=["connection"])


@pytest.mark.anyio
async def test_a_bucket_reads_back_typed_without_what_was_left_out(target):
    item, now = Item(Decimal("1.10"), Size.LARGE, "7"), datetime.now(UTC)
    cart = Cart([item], {"b", "a"}, now, date(2026, 1, 2), UUID(int=1), b"\xff", object())
    async with StateBus(target) as bus:
        await bus.session("s").set_bucket(CART, cart)
    async with StateBus(target) as bus:
        state = await bus.session("s").snapshot()
    cart.connection = None
    assert state.get_bucket(CART) == cart


def test_changing_what_was_read_changes_no_state():
    state = AppState("s")
    assert state.get_bucket(CART) is None
    state.set_bucket(CART, Cart())
    state.get_bucket(CART).tags.add("x")
    assert state.get_bucket(CART) == Cart()


def test_an_older_version_is_upgraded_a_step_at_a_time():
    @dataclass
    class Old:
        tag: str

    def upgrade(data, version):
        return {"tags": [data["tag"]]} if version == 1 else data | {"picture": b"v3"}

    state = AppState("s")
    state.set_bucket(Bucket("cart", Old), Old("gift"))
    new = Bucket("cart", Cart, version=3, upgrade=upgrade, omit=["connection"])
    assert state.get_bucket(new) == Cart(tags={"gift"}, picture=b"v3")
    with pytest.raises(InvalidValueError, match="upgrade="):
        state.get_bucket(Bucket("cart", Cart, version=2, omit=["connection"]))
    state.set_bucket(new, Cart())
    with pytest.raises(NewerFormatError, match="version 3"):
        state.get_bucket(CART)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (Item(Decimal(1), Size.LARGE), "holds Cart, not Item"),
        (Cart(tags={5}), r"cart\.tags would not read back equal"),
        (Cart(tags="abc"), r"cart\.tags would not read back equal"),
        (Cart(paid_at="today"), r"cart\.paid_at"),
    ],
)
def test_what_would_not_read_back_equal_is_refused(value, complaint):
    state = AppState("s")
    with pytest.raises(InvalidValueError, match=complaint):
        state.set_bucket(CART, value)
    assert state.seq == 0


def test_a_bucket_needs_a_class_and_defaults_for_what_it_leaves_out():
    with pytest.raises(InvalidValueError, match="attrs class or a dataclass"):
        Bucket("b", dict)
    # An older cattrs finds out only when it meets a value.
    with pytest.raises(InvalidValueError, match=r"name it in omit|b\.connection"):
        AppState("s").set_bucket(Bucket("b", Cart), Cart())
    with pytest.raises(InvalidValueError, match="expected a Bucket"):
        AppState("s").get_bucket("cart")
    with pytest.raises(InvalidValueError, match="no field 'price' with a default"):
        Bucket("b", Item, omit=["price"])
