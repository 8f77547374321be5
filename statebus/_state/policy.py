"""What a bus asks of every write. Commands consult it, and none of it is in the log."""

import attrs

from statebus._model.agent import Permissions
from statebus._model.tokens import CountTokens
from statebus._state.guards import Guard
from statebus.errors import SetupError


@attrs.frozen
class Policy:
    """The token counter, the guards in order, and the permission rules under every session.

    With ``format_1``, release 1.0 may still read the store, so only its events are written.
    """

    count: CountTokens
    guards: tuple[Guard, ...] = ()
    permissions: Permissions | None = None
    format_1: bool = False

    def need_format_2(self, feature: str) -> None:
        if self.format_1:
            raise SetupError(f"{feature} needs a store in format 2; run `statebus upgrade`")
