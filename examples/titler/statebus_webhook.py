"""Posts each finished turn to a URL, through crashes: ``StateBus(url, plugins=["webhook"])``.

A notice arrives at least once. A repeat has the same body and the same ``Idempotency-Key``, by
which the receiver knows it. One that is refused is tried again, and in the end parked, where
``statebus subscribers`` shows it.
"""

import hashlib
import os

import httpx

from statebus import Plugin, on
from statebus.errors import SetupError
from statebus.events import TurnEnded


class Webhook(Plugin):
    """``url`` defaults to the variable ``WEBHOOK_URL``."""

    def __init__(self, url: str | None = None) -> None:
        self._url = url or os.environ.get("WEBHOOK_URL", "")
        if not self._url.startswith(("http://", "https://")):
            raise SetupError("the webhook needs an http:// or https:// URL; set WEBHOOK_URL")

    async def start(self) -> None:
        self._client = httpx.AsyncClient(timeout=10)

    async def stop(self) -> None:
        await self._client.aclose()

    @on(TurnEnded, durable="webhook", start="now", concurrency=8)
    async def post(self, event: TurnEnded) -> None:
        if event.copied:  # A fork inherited it, and its parent's notice has been sent.
            return
        # Hashed, because a session's id may hold characters that a header may not.
        key = hashlib.sha256(f"{event.cursor} {event.session_id}".encode()).hexdigest()
        notice = {
            "session_id": event.session_id,
            "turn_id": event.turn_id,
            "outcome": event.outcome,
            "at": event.at.isoformat(),
        }
        response = await self._client.post(self._url, json=notice, headers={"Idempotency-Key": key})
        if not response.is_success:
            # Not raise_for_status(): a parked error is stored, and the URL may hold a secret.
            raise RuntimeError(f"the webhook's receiver answered {response.status_code}")
