"""Durable subscribers, which hear every event of the store at least once.

The store keeps each name's place in each log, and work is due wherever a head is past that place.
That is the only truth: hints of moved sessions make delivery prompt, and a scan of every session,
at the start and now and then, finds whatever they missed. A place moves by compare-and-set, after
the handler and in batches, so a crash repeats a few events and loses none.

Sessions are dealt into a fixed number of shares, and a name's workers divide those by leases. One
worker at a time therefore delivers a session's events, in order. A deletion turns a place into a
removal, which is delivered as a notice before anything of a new log with the same id.
"""
