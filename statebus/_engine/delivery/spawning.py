"""Users' own background work."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any, NamedTuple

from statebus._engine.delivery.causes import CAUSE, Cause, Origin
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.runtime.calling import pass_on_cancellation
from statebus._engine.runtime.tasks import Job, Tasks, clear_task_locals
from statebus._engine.storage.bindings import bind
from statebus._engine.storage.reader import LogReader
from statebus._model.values import wrong_type


class Spawned(NamedTuple):
    """``cause`` is the handling of an event that it comes from, if any."""

    job: Job
    fn: object
    cause: Cause | None


class Spawner:
    """The tasks that ``bus.spawn`` started and that are still running."""

    def __init__(self, publisher: Publisher, tasks: Tasks, reader: LogReader) -> None:
        self._reader = reader
        self._publisher = publisher
        self._tasks = tasks
        self.running: dict[object, Spawned] = {}

    def start(self, fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        if not callable(fn):
            raise wrong_type("fn", "an async function, followed by its arguments", fn)
        subscribers, outstanding = self._publisher.subscribers, self._publisher.outstanding
        cause, context = None, copy_context()
        if (handler := subscribers.running) is not None:
            # A plain handler is writing back, and drain() waits for that as for the handler.
            origin: Origin = subscribers.origin
            cause = Cause(*origin.answers(outstanding), handler)
            outstanding.add(cause.cascade.generation)
            context.run(bind, self._reader, origin.state.session_id, origin.state._root.log_id)
        name = object()
        job = context.run(self._tasks.start, self._run, name, fn, args, cause, inherit=True)
        self.running[name], job.vital = Spawned(job, fn, cause or CAUSE.get()), False

    async def _run(
        self, name: object, fn: Callable[..., Awaitable[object]], args: Any, cause: Cause | None
    ) -> None:
        clear_task_locals()
        if cause is not None:
            CAUSE.set(cause)
        try:
            await fn(*args)
        except BaseException as error:
            await pass_on_cancellation(error)
            self._publisher.report(error, None, fn)
        finally:
            del self.running[name]
            if cause is not None:
                cause.active = False
                self._publisher.outstanding.remove(cause.cascade.generation)

    async def wait(self) -> None:
        while self.running:
            await next(iter(self.running.values())).job.done.wait()
