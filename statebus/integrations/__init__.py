"""Adapters for agent frameworks. Each is imported by name, and none imports its framework."""
