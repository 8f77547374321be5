"""Rules of the state machine: forks that stay, and erasing in them and in their parent."""

import anyio
import pytest

from statebus.errors import NotFoundError
from tests.faults.logs import Log
from tests.faults.machine import Machine, flags, pick, picks, step

MOST_FORKS = 3


def erasable(model):
    """A reply that ended with no content left no message."""
    return [
        node for node in model.said if node.secrets or node.number is not None or node.line.erased
    ]


class Erasure(Machine):
    @step(lambda model: model.path and "churn" not in model.variables, which=picks, back=picks)
    async def fork(self, which, back):
        parent = pick(self.logs, which)
        seqs = [seq for seq in reversed(parent.past) if seq]
        await self.make_fork(parent, pick(seqs or [parent.state.seq], back))
        if len(self.forks) > MOST_FORKS:
            await self.delete(self.forks[0])

    async def make_fork(self, parent, seq):
        id = f"{self.id} fork {next(self.numbers)}"
        await self.bus.session(parent.id).fork(id, seq)
        model = parent.past.get(seq, parent.model).fork(self.model.clock)
        model.metadata["forked_from"] = {"session_id": parent.id, "seq": seq}
        model.metadata.pop("fork_ancestors", None)
        if parent.ancestors:
            model.metadata["fork_ancestors"] = [log.id for log in reversed(parent.ancestors)]
        self.forks.append(Log(id, model, (*parent.ancestors, parent), seq))

    @step(erasable, which=picks, number=picks, in_fork=flags)
    async def erase_one(self, which, number, in_fork):
        log = pick(self.logs[::-1], which) if in_fork else self.log
        with pytest.raises(NotFoundError, match="has never had"):
            await self.bus.session(log.id).erase("no such message")
        if nodes := erasable(log.model):
            node = pick(nodes[::-1], number)
            log.model.inbox.pop(node, None)
            await self.erase(log, {node.id}, message_id=node.id)

    @step(erasable, which=picks, number=picks, in_fork=flags)
    async def erase_by_time(self, which, number, in_fork):
        log = pick(self.logs[::-1], which) if in_fork else self.log
        clock = pick(range(1, len(self.times)), number)
        ids = {node.id for node in log.model.said if node.born < clock}
        await self.erase(log, ids, before=self.times[clock])

    async def erase(self, log, ids, **arguments):
        """A running turn ends while the erasure waits for it."""
        counts = []

        async def erase():
            counts.append(await self.bus.session(log.id).erase(**arguments))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(erase)
            if self.puppet and log is self.log:
                await self.end_turn(self.abort_turn)
        had_content = [node for node in erasable(log.model) if not node.line.erased]
        expected = sum(node.id in ids for node in had_content)
        assert counts[0] >= expected if log.model.has_compacted else counts[0] == expected
        self.erase_in_models(log, ids)

    def erase_in_models(self, origin, ids):
        for log in self.logs:
            if log is origin or origin in log.ancestors:
                for model in log.model, *log.past.values():
                    model.blank(ids)
                log.model.drop_what_is_erased()

    @step(lambda model: len(model.path) > 3, which=picks, number=picks)
    async def delete_and_erase(self, which, number):
        """Forks outlive their parent, and an erasure in its name still finds them."""
        log = pick(self.logs[::-1], which)
        await self.delete(log)
        heirs = [fork for fork in self.forks if log in fork.ancestors]
        kept = {node.id for fork in heirs for node in erasable(fork.model)}
        if ids := [node.id for node in erasable(log.model) if node.id in kept]:
            id = pick(ids, number)
            assert await self.bus.session(log.id).erase(id) == 0
            self.erase_in_models(log, {id})
