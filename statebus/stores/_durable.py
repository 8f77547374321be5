"""Which optional parts a built-in durable store has, and the errors for those that it lacks."""

from abc import abstractmethod

from statebus.errors import SetupError
from statebus.stores._base import Store


class DurableStore(Store):
    """In format 2 it has every optional part. Only ``create=False`` leaves it in format 1."""

    _create: bool

    @property
    @abstractmethod
    def _is_upgraded(self) -> bool: ...

    @abstractmethod
    def _check_open(self) -> None: ...

    @property
    def keeps_subscribers(self) -> bool:
        return self._is_upgraded

    @property
    def keeps_status(self) -> bool:
        return self._is_upgraded

    @property
    def keeps_files(self) -> bool:
        return self._is_upgraded

    @property
    def can_rewrite(self) -> bool:
        return self._is_upgraded

    @property
    def can_pack(self) -> bool:
        return self._is_upgraded and self._create

    def _check_subscribers(self, method: str) -> None:
        self._check_open()
        if not self._is_upgraded:
            raise self._lacks(method)

    def _check_status(self, method: str) -> None:
        self._check_open()
        if not self._is_upgraded:
            raise self._keeps_no_status(method)

    def _check_content(self, feature: str, method: str) -> None:
        self._check_open()
        if not self._is_upgraded:
            raise self._needs(feature, method)

    def _check_can_pack(self) -> None:
        self._check_open()
        if not self._create:
            raise SetupError(f"{self!r} was opened with create=False, so it does not pack.")
