"""The tests that every store passes. Needs pytest."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("_appends", "_listing", "_sharing", "_support"))
)

from statebus.stores import Store  # noqa: E402
from statebus.testing.contract._appends import AppendTests  # noqa: E402
from statebus.testing.contract._listing import ListingTests, RemovalTests  # noqa: E402
from statebus.testing.contract._sharing import SharingTests  # noqa: E402

__all__ = ["StoreContract"]


@pytest.mark.anyio
class StoreContract(AppendTests, ListingTests, RemovalTests, SharingTests):
    """Subclass this as ``TestMyStore``, with a ``store`` fixture that gives an open, empty store.

    If processes can share your store, also override ``peer``.
    """

    @pytest.fixture
    def peer(self, store: Store) -> Store:
        """A second open store on the same data, as another process would have."""
        return store
