"""Deleting a session under its lock, and telling the bus that one is gone."""

import time

from statebus._engine.delivery.causes import CAUSE, Origin
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.runtime.retry import PATIENCE, retry_briefly, retry_while_unavailable
from statebus._engine.storage.bindings import binding_of
from statebus._engine.storage.cache import SessionCache
from statebus._engine.storage.reader import LogReader, deleted
from statebus._engine.write.pipeline import Pipeline
from statebus._state.buckets import Root
from statebus._state.policy import Policy
from statebus._state.state import working_copy
from statebus.events import SessionRemoved
from statebus.stores import Head


class Remover:
    """Takes sessions out of the store and out of the bus's memory."""

    def __init__(
        self,
        reader: LogReader,
        cache: SessionCache,
        publisher: Publisher,
        pipeline: Pipeline,
        policy: Policy,
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._publisher = publisher
        self._pipeline = pipeline
        self._policy = policy

    async def delete(self, session_id: str) -> bool:
        store, write = self._reader.store, await self._pipeline.begin(session_id)
        try:
            deadline = write.deadline or time.monotonic() + PATIENCE
            heads = await retry_while_unavailable(store.heads, [session_id], deadline=deadline)
            self._check_head(session_id, head := heads.get(session_id))
            existed = await retry_while_unavailable(store.delete, session_id, deadline=deadline)
            if binding := binding_of(self._reader, session_id):
                binding.void = True
            self.forget(session_id, "deleted" if existed else None, head)
            return existed
        finally:
            self._pipeline.end(write)

    async def check_bound(self, session_id: str) -> None:
        """Refuse work that belongs to a deleted log, if another one has that id now."""
        if binding_of(self._reader, session_id):
            heads = await retry_briefly(self._reader.store.heads, [session_id])
            self._check_head(session_id, heads.get(session_id))

    def _check_head(self, session_id: str, head: Head | None) -> None:
        binding = binding_of(self._reader, session_id)
        if binding and head and head.log_id != binding.log_id:
            raise deleted(session_id, ", and the one that has its id now is another")

    def forget(self, session_id: str, reason: str | None, head: Head | None = None) -> None:
        """Tell the cache and the followers that a session is gone, and subscribers why."""
        cached = self._cache.all.get(session_id)
        known = head or (cached and cached.root) or Root(session_id)
        if reason == "expired" and cached is not None and cached.users:
            # Expiry holds no lock, so whoever is using the session may have made it again since.
            known = Root(session_id)
            self._publisher.heads.moved(session_id)
        else:
            self._cache.forget(session_id)
            self._publisher.heads.deleted(session_id)
        if reason is not None:
            origin = Origin()
            origin.cause = CAUSE.get()
            origin.state = working_copy(Root(session_id, known.log_id), self._policy)
            notice = SessionRemoved._now(session_id, known.log_id, known.seq, reason)
            self._publisher.publish([notice], origin)
