"""Users' own background work."""

from collections.abc import Awaitable, Callable
from typing import Any

from statebus._engine.causes import CAUSE, Cause
from statebus._engine.core import Core
from statebus._engine.mailbox import pass_on_cancellation
from statebus._engine.tasks import Job
from statebus._engine.toolrun import RUNNING
from statebus._engine.transaction import ENCLOSING
from statebus._model.values import wrong_type


class Spawned:
    """The tasks that ``bus.spawn`` started and that are still running, with their functions."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.running: dict[object, tuple[Job, object]] = {}

    def start(self, fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        core = self._core
        core.check()
        if not callable(fn):
            raise wrong_type("fn", "an async function, followed by its arguments", fn)
        cause = None
        if (handler := core.subscribers.running) is not None:
            # A plain handler is writing back, and drain() waits for that as for the handler.
            cause = Cause(*core.origin(), handler)
            core.outstanding.add(cause.cascade.generation)
        name = object()
        self.running[name] = core.tasks.start(self._run, name, fn, args, cause, inherit=True), fn

    async def _run(
        self, name: object, fn: Callable[..., Awaitable[object]], args: Any, cause: Cause | None
    ) -> None:
        ENCLOSING.set(())
        RUNNING.set(None)
        if cause is not None:
            CAUSE.set(cause)
        try:
            await fn(*args)
        except BaseException as error:
            await pass_on_cancellation(error)
            self._core.subscribers.report(error, None, fn)
        finally:
            del self.running[name]
            if cause is not None:
                cause.active = False
                self._core.outstanding.remove(cause.cascade.generation)

    async def wait(self) -> None:
        while self.running:
            await next(iter(self.running.values()))[0].done.wait()
