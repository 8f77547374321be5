"""The window: what a model is sent."""
