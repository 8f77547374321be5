"""The four routes that CopilotKit's client calls."""

from functools import partial

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from statebus.errors import InvalidValueError
from statebus.web._agui._input import read_run
from statebus.web._agui._route import what_is_new
from statebus.web._agui._variables import set_by_page
from statebus.web._copilotkit._cuts import with_cut
from statebus.web._copilotkit._run import PageRun
from statebus.web._copilotkit._stop import note_queued, stop_run
from statebus.web._following import follow
from statebus.web._http import json_response, optional
from statebus.web._routing import route
from statebus.web._settings import Settings
from statebus.web._show import hides
from statebus.web._submission import Outcome, submit

#: The agent that CopilotKit's components use unless they are given another.
_AGENT = "default"
#: The release of CopilotKit whose routes these are.
_VERSION = "1.85.0"
_ROUTE = "/copilotkit/agent/"


def copilotkit_routes(app: Settings) -> list[Route]:
    return [
        Route("/copilotkit/info", _info),
        Route(_ROUTE + "{agent}/run", partial(_run, app), methods=["POST"]),
        Route(_ROUTE + "{agent}/connect", partial(_connect, app), methods=["POST"]),
        route(_ROUTE + "{agent}/stop/{thread:path}", partial(_stop, app), "POST"),
    ]


async def _info(request: Request) -> Response:
    agents = {_AGENT: {"name": _AGENT, "description": ""}}
    return json_response({"version": _VERSION, "agents": agents, "telemetryDisabled": True})


async def _run(app: Settings, request: Request) -> Response:
    _check_agent(request)
    request, session, asked = await read_run(app, request, _ROUTE)
    if "copilotkitSuggest" in asked.tool_names:  # Its prompt would be stored as a user's message.
        raise InvalidValueError("tools: this app generates no suggestions; give fixed ones")
    state = await session.snapshot()
    new = with_cut(app, state, asked, await what_is_new(app, session, state, asked))
    new = attrs.evolve(new, variables=await set_by_page(app, session, state, asked))
    run = PageRun(app, asked, await submit(app, request, session, new))
    if run.awaited is not None and (new.said or new.answers or new.results):
        await note_queued(session, asked.run_id, run.awaited)
    return follow(app, request, session, run)


async def _connect(app: Settings, request: Request) -> Response:
    _check_agent(request)
    request, session, asked = await read_run(app, request, _ROUTE)
    # The client empties its list as the answer begins, but for its reasoning.
    asked.known = [id for id in asked.known if id.endswith(":thinking")]
    state = await session.snapshot()
    queued = [message.id for message in state.inbox if not hides(message, app.show)]
    outcome = Outcome(state, queued[-1] if queued else None)
    return follow(app, request, session, PageRun(app, asked, outcome))


async def _stop(app: Settings, request: Request) -> Response:
    _check_agent(request)
    request, body = await app.gate.read_post(request)
    session = app.bus.session(request.path_params["thread"])
    stopped = await stop_run(app, request, session, optional(body, "runId", str))
    return json_response({"stopped": stopped})


def _check_agent(request: Request) -> None:
    if request.path_params["agent"] != _AGENT:
        raise HTTPException(404, f"this app has one agent, which is named {_AGENT!r}")
