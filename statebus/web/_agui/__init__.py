"""The AG-UI protocol. The thread is the session, whose transcript and variables are the truth."""

from statebus.web._agui._route import run_agent

__all__ = ["run_agent"]
