"""Storing a tool's progress without ever holding the tool up."""

import anyio

from statebus._engine.turn.writer import TurnWriter
from statebus._model.blocks import ToolUseBlock
from statebus._state.activity import report_progress
from statebus._state.state import AppState
from statebus._state.subscribers import logger
from statebus.errors import StateBusError


class Progress:
    """The first report is stored at once. After it, the latest is, once each flush interval."""

    def __init__(self, writer: TurnWriter, call: ToolUseBlock) -> None:
        self._writer = writer
        self._call = call
        self._latest: str | None = None
        self._stored: str | None = None
        self._flushing = False

    def report(self, text: str) -> None:
        self._latest = text
        if not self._flushing:
            self._flushing = True
            self._writer.core.tasks.start(self._flush, inherit=True)

    def emit(self, state: AppState) -> str | None:
        """Log the latest report, unless the state has it, and return it."""
        text = self._latest
        if text is not None and state.tool_progress.get(self._call.key) != text:
            report_progress(state, self._call, text)
        return text

    async def _flush(self) -> None:
        try:
            while self._latest != self._stored:
                self._stored = await self._writer.store(self.emit)
                await anyio.sleep(self._writer.core.options.flush_interval)
        except StateBusError as error:  # The tool's result meets the same error, and reports it.
            logger.debug("the progress of call %r is not stored: %s", self._call.key, error)
        finally:
            self._flushing = False
