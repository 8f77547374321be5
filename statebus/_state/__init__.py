"""The state and its rules. Nothing here does I/O or knows of an event loop."""
