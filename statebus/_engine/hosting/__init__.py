"""A bus and its turns for code that runs somewhere else: in a framework's callbacks.

A `Link` takes calls from any thread or loop to the bus's own. A `Run` holds a turn in a job of the
bus, and carries out there what the callbacks report. `statebus.integrations.kit` exports both.
"""
