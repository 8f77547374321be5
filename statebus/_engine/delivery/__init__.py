"""Telling others what was stored.

There are two ways. The publisher pushes this bus's own commits to its subscribers: plain handlers
run inline, and each async one has a mailbox. Followers hear every process: the head watcher notices
that a log has moved, and each follower reads on from its own position. Both keep a bounded number
of events in memory, and read the rest back from the log.
"""
