"""Frozen values, blocks and messages, and their encoding."""
