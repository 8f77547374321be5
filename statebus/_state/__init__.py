"""A session's state and every rule about it, with no event loop and no I/O.

The state is a small mutable root that holds one immutable bucket for each concern (`buckets.py`).
Commands check a request and emit events. Reducers fold each event into the root, and `rules.py` has
the table of them. `state.py` puts the buckets' mixins together as `AppState` and `ImmutableState`.
"""
