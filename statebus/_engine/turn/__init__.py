"""Holding a session for one run of an agent loop, with its replies and its tools.

A lease says who may start a turn, and the log says who may write. The turn, its replies and its
tools all write through one `TurnWriter`, which checks in each write that the log still names this
turn. So a holder that has outlived its lease can do no harm.
"""
