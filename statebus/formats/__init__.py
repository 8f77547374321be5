"""Conversion to and from the formats of model providers."""
