"""The running side of statebus: locks, tasks, storage and delivery around the rules in `_state`.

The modules here are the public objects, and `core.py` wires one bus's parts together. The packages
hold the machinery, and each imports only those listed after it:

- `turn` holds a session for one run of an agent loop.
- `durable` delivers every event of the store to named subscribers, through crashes.
- `write` takes a change through the session's lock into the store.
- `delivery` tells subscribers and followers what was stored.
- `storage` reads logs, and keeps recent states in memory.
- `runtime` has the tasks and the primitives that they wait with.
"""
