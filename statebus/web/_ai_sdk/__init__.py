"""The protocol of the AI SDK's ``useChat``, which assistant-ui speaks too. A chat is a session."""

from statebus.web._ai_sdk._routes import ai_sdk_routes

__all__ = ["ai_sdk_routes"]
