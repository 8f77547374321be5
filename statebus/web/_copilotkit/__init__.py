"""The routes of CopilotKit's runtime, which are AG-UI runs with loading and Stop set apart."""

from statebus.web._copilotkit._routes import copilotkit_routes

__all__ = ["copilotkit_routes"]
