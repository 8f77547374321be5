"""The one way in which a change reaches the store: begin, change, commit, publish.

A write takes the session's lock and changes a working copy of its last known state. The store
accepts the resulting events only if the log still ends where that state did. So the lock orders the
writers of one process, the store orders processes, and a failed write is just a dropped copy.
"""
