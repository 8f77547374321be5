"""Plugins: subscribers with a lifetime, passed as objects or by their entry-point names."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack

from statebus._engine.durable.spec import Start
from statebus._model.values import check_count, wrong_type
from statebus._state.state import State
from statebus._state.subscribers import event_types
from statebus.errors import SetupError
from statebus.events import Event

if TYPE_CHECKING:
    from statebus._engine.bus import StateBus

F = TypeVar("F", bound=Callable[..., object])
GROUP = "statebus.plugins"


class Durability(TypedDict, total=False):
    """The options of ``bus.subscribe`` that go with ``durable=``."""

    start: Start
    batch: bool
    retries: int
    backoff: float


Interest = tuple[tuple[type[Event], ...], dict[str, Any]]


def on(
    *types: type[Event],
    concurrency: int = 1,
    durable: bool | str = False,
    **durability: Unpack[Durability],
) -> Callable[[F], F]:
    """Subscribe a plugin's method to these events, or to all, as ``bus.subscribe`` would.

    With ``durable=True`` the subscriber is named after the plugin and the method.
    """
    checked = event_types(types)
    check_count(concurrency, "concurrency", 1)
    if unknown := durability.keys() - Durability.__optional_keys__:
        raise TypeError(f"on() got an unexpected keyword argument {min(unknown)!r}")

    def mark(method: F) -> F:
        earlier, options = vars(method).get("_statebus_on", ((), {"concurrency": 1}))
        options = {**options, **durability, "concurrency": max(options["concurrency"], concurrency)}
        if durable is not False:
            options["durable"] = durable
        vars(method)["_statebus_on"] = (earlier + checked, options)
        return method

    return mark


class Plugin:
    """The base of plugins. ``bus`` is set before `start`, and handlers are subscribed after it."""

    bus: "StateBus"

    @property
    def name(self) -> str:
        """The prefix of this plugin's variables: by default its class name in lower case."""
        return type(self).__name__.lower()

    def key(self, key: str) -> str:
        """Return the name of a variable of this plugin's own, ``"<name>:<key>"``."""
        return f"{self.name}:{key}"

    def variables(self, state: State) -> Mapping[str, Any]:
        """Return this plugin's variables, without their prefix."""
        prefix, found = self.key(""), state.variables
        return {key.removeprefix(prefix): found[key] for key in found if key.startswith(prefix)}

    async def start(self) -> None:
        """Called when the bus opens."""

    async def stop(self) -> None:
        """Called when the bus closes, after the last event and while it can still write."""


def handlers_of(plugin: Plugin) -> Iterator[tuple[Callable[[Any], object], Interest]]:
    """Yield the marked methods in the order of definition. An override inherits its mark."""
    marks: dict[str, Interest] = {}
    for cls in reversed(type(plugin).__mro__):
        for name, member in vars(cls).items():
            if callable(member) and hasattr(member, "_statebus_on"):
                marks[name] = member._statebus_on
    for name, (types, options) in marks.items():
        if options.get("durable") is True:
            options = options | {"durable": f"{plugin.name}.{name}"}
        yield getattr(plugin, name), (types, options)


async def call_hook(hook: Callable[[], object]) -> None:
    if inspect.isawaitable(result := hook()):
        await result


def load_plugin(plugin: object) -> Plugin:
    if isinstance(plugin, str):
        plugin = _by_name(plugin)
    if not isinstance(plugin, Plugin):
        raise wrong_type("plugins", "a Plugin object or its entry-point name", plugin)
    return plugin


def _by_name(name: str) -> object:
    from importlib.metadata import entry_points

    installed = entry_points(group=GROUP)
    if name not in installed.names:
        known = ", ".join(sorted(installed.names)) or "none"
        raise SetupError(f"no installed package has a plugin named {name!r}; there are: {known}")
    try:
        return installed[name].load()()
    except Exception as error:
        raise SetupError(f"the plugin {name!r} could not be loaded: {error}") from error
