"""Tasks, synchronisation and event loops. Nothing here knows about sessions.

All of a bus's background work runs as jobs in one task group. A job is shielded from the
cancellation of whoever started it, so work that must finish, such as storing the end of a turn,
does finish, and the bus alone decides the order of shutdown.
"""
