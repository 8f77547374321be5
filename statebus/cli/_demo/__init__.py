"""The demo: an ordinary agent loop with a scripted model, shown in the terminal and in a page."""

from statebus.cli._demo._command import demo

__all__ = ["demo"]
