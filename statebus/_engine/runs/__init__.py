"""Workers, which answer what was sent and finish what other workers began.

Each write leaves a label on a session that needs a worker: "ready" if a turn should start now, and
"held" if one is running. A worker lists the ready sessions whenever any session moves, and takes
each by its lease. It lists the held ones now and then, to end the turns of dead processes, which
makes them ready. A run that waits for an answer has neither label, and so costs nothing.
"""
