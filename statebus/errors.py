"""Every error that statebus raises."""


class StateBusError(Exception):
    """The base of every statebus error."""


class InvalidValueError(StateBusError, ValueError):
    """A value or an argument was refused. ``path`` says where, when it lies inside a value."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class FrozenValueError(StateBusError, TypeError):
    """Code tried to change a value that it read from the state."""


class NotFoundError(StateBusError, LookupError):
    """No session, message, call, task or position has that name."""


class DuplicateMessageError(StateBusError):
    """The transcript holds this message id with other content."""


class RefusedError(StateBusError):
    """A guard refused a message. Web clients and models may be shown the ``reason``."""

    def __init__(self, reason: str = "a guard refused the message") -> None:
        super().__init__(reason)

    @property
    def reason(self) -> str:
        return str(self)


class ToolStateError(StateBusError):
    """A tool call cannot take that step from its state, or a result answers no open call."""


class MisuseError(StateBusError, RuntimeError):
    """An object was used while closed, or from the wrong event loop."""


class SetupError(StateBusError):
    """A store URL, a plugin name or a missing extra keeps statebus from starting."""


class ReentrantError(StateBusError):
    """The call would wait for something that its own caller holds."""


class ConflictError(StateBusError):
    """Another writer moved the session first. Nothing was stored."""


class SessionDeleted(StateBusError):
    """The log that was being read has been deleted."""


class FeedbackLoopError(StateBusError):
    """A handler kept answering the events that it caused."""


class SubscriberTimeoutError(StateBusError):
    """A subscriber or spawned task was still busy at the closing deadline."""


class SessionBusyError(StateBusError):
    """Another turn is running and ``if_busy="reject"`` was asked for, or the inbox is full."""


class DuplicateTurnError(StateBusError):
    """The session has already had a turn with this id."""


class TurnLostError(StateBusError):
    """The log no longer names this turn, so it may not write."""


class StepLimitError(StateBusError):
    """The model has had ``max_steps`` replies since the user spoke, and has not finished."""


class WindowTooSmallError(StateBusError):
    """The smallest valid window is over a limit by ``excess`` tokens or messages."""

    def __init__(self, message: str, excess: int = 0) -> None:
        super().__init__(message)
        self.excess = excess


class CompactionError(StateBusError):
    """The summariser gave no summary. The session is unchanged."""


class FormatError(StateBusError, ValueError):
    """A request, stream or file is not in the format that was expected."""


class StreamError(StateBusError):
    """A provider's stream broke off or reported an error. What arrived is kept."""


class StoreError(StateBusError):
    """The store failed. A write that raises this, but not `CommitUnknownError`, stored nothing."""


class StoreUnavailableError(StoreError):
    """The store cannot be reached now. Trying again later may work."""


class CommitUnknownError(StoreError):
    """Contact was lost during a commit. The write is whole or absent; read to find out which."""


class NewerFormatError(StoreError):
    """The data was written by a newer statebus, and was left untouched."""


class CorruptLogError(StoreError):
    """Record ``seq`` of session ``session_id`` is damaged or missing."""

    def __init__(self, message: str, session_id: str = "", seq: int = 0) -> None:
        super().__init__(message)
        self.session_id = session_id
        self.seq = seq
