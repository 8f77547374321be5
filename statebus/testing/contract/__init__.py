"""The tests that every store passes. Needs pytest."""

import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{name}"
        for name in (
            "_appends",
            "_files",
            "_listing",
            "_packing",
            "_positions",
            "_rewriting",
            "_sharing",
            "_status",
            "_subscribers",
            "_support",
        )
    )
)

from statebus.stores import Store  # noqa: E402
from statebus.testing.contract._appends import AppendTests  # noqa: E402
from statebus.testing.contract._files import FileContract  # noqa: E402
from statebus.testing.contract._listing import ListingTests, RemovalTests  # noqa: E402
from statebus.testing.contract._packing import PackContract  # noqa: E402
from statebus.testing.contract._positions import PositionContract  # noqa: E402
from statebus.testing.contract._rewriting import RewriteContract  # noqa: E402
from statebus.testing.contract._sharing import SharingTests  # noqa: E402
from statebus.testing.contract._status import StatusContract  # noqa: E402
from statebus.testing.contract._subscribers import SubscriberContract  # noqa: E402

__all__ = [
    "FileContract",
    "PackContract",
    "PositionContract",
    "RewriteContract",
    "StatusContract",
    "StoreContract",
    "SubscriberContract",
]


@pytest.mark.anyio
class StoreContract(AppendTests, ListingTests, RemovalTests, SharingTests):
    """Subclass this as ``TestMyStore``, with a ``store`` fixture that gives an open, empty store.

    If processes can share your store, also override ``peer``.
    """

    @pytest.fixture
    def peer(self, store: Store) -> Store:
        """A second open store on the same data, as another process would have."""
        return store
