"""What stands between the inspector and every other page that the browser has open."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port will do, since a tunnel may change it. A name that an attacker points here will not.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
# A browser sends no token for these, and they hold no data.
_CODE = re.compile(r"/static/[a-z-]+\.(js|css|svg)|/api/client\.js")
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}


class Guard:
    """Checks Host and the token. The token is in no cookie, which other local ports would get."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # A browser obeys every policy, so a download keeps its own sandbox.
                headers.append("content-security-policy", "; ".join(_POLICY))
            await send(message)

        refusal = self._refusal(Request(scope))
        app = self._app if refusal is None else PlainTextResponse(refusal, 403)
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> str | None:
        if not _LOOPBACK.fullmatch(request.headers.get("host", "")):
            return "The inspector answers only as 127.0.0.1 or localhost."
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        given = (bearer or request.query_params.get("token", "")).encode(errors="replace")
        if secrets.compare_digest(given, self._token) or _CODE.fullmatch(request.scope["path"]):
            return None
        return "The token is missing or out of date. Open the whole link that statebus printed."
