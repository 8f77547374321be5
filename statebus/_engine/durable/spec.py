"""What a durable subscription asks for."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from statebus._model.values import check_choice, check_count, check_flag, check_name, check_seconds
from statebus.events import Event

Start = Literal["beginning", "now"]
MAX_NAME = 200


class Spec(NamedTuple):
    """The arguments of ``bus.subscribe(durable=name)``."""

    name: str
    handler: Callable[[Any], Awaitable[object]]
    types: tuple[type[Event], ...]
    concurrency: int
    start: Start = "beginning"
    batch: bool = False
    retries: int = 10
    backoff: float = 0.1

    def check(self) -> None:
        check_name(self.name, "durable", MAX_NAME)
        check_choice(self.start, "start", ("beginning", "now"))
        check_flag(self.batch, "batch")
        check_count(self.retries, "retries")
        check_seconds(self.backoff, "backoff")

    def pause_after(self, failures: int) -> float:
        """Return the seconds before the next try. They double, up to a minute."""
        return min(self.backoff * 2.0 ** min(failures - 1, 30), max(self.backoff, 60))
