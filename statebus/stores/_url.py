"""A server's URL, taken apart so that its password reaches the driver and nothing else."""

import math
import re
from urllib.parse import quote, unquote

from statebus.errors import SetupError

_URL = re.compile(
    r"(?P<scheme>\w+)://(?:(?P<user>[^/?]*)@)?(?P<hosts>[^/?@]*)(?P<path>/[^?@]*)?"
    r"(?:\?(?P<query>[^@]*))?"
)
_HOST = re.compile(r"(\[[\w:.%]+\]|[\w.%-]*)(:[0-9]{0,5})?")


class ServerUrl:
    """``str()`` gives only the scheme, hosts and path. No error here quotes the URL."""

    def __init__(self, url: str, schemes: tuple[str, ...]) -> None:
        found = _URL.fullmatch(url) if isinstance(url, str) else None
        if not found or found["scheme"] not in schemes or not _are_hosts(found["hosts"]):
            raise SetupError(
                f"The URL is not of the form {schemes[0]}://user:password@host:port/database. "
                "Percent-encode any / ? or @ in a password or an option (%2F, %3F, %40)."
            )
        self.scheme, self.hosts, self.path = found["scheme"], found["hosts"], found["path"] or ""
        self._user = [unquote(part) for part in (found["user"] or "").split(":", 1)]
        pairs = (pair.partition("=") for pair in (found["query"] or "").split("&") if pair)
        self.options = {unquote(name): unquote(value) for name, _, value in pairs}
        self._secrets = self._user[1:] + [v for k, v in self.options.items() if "password" in k]

    def __str__(self) -> str:
        return f"{self.scheme}://{self.hosts}{self.path}"

    def take(self, name: str, given: object, default: object) -> str:
        """Remove one of our own options, and return it. An argument wins over the URL."""
        in_url = self.options.pop(name, default)
        return str(in_url if given is None else given)

    def take_number(self, name: str, given: float | None, default: float) -> float:
        try:
            number = float(self.take(name, given, default))
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise SetupError(f"{name} must be a number above 0, such as {default}.")
        return number

    def for_driver(self) -> str:
        """Return the URL with its password, and without the options that were taken."""
        user = ":".join(quote(part, safe="") for part in self._user)
        query = "&".join(f"{quote(k)}={quote(v, safe='')}" for k, v in self.options.items())
        return (
            f"{self.scheme}://{user and user + '@'}{self.hosts}{self.path}{query and '?' + query}"
        )

    def scrub(self, error: BaseException) -> str:
        """Return a driver's message on one line, without any password."""
        text = str(error) or type(error).__name__
        for secret in filter(None, self._secrets):
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
        return " ".join(text.split())[:400].rstrip(".")


def _are_hosts(hosts: str) -> bool:
    return all(_HOST.fullmatch(host) for host in hosts.split(","))
