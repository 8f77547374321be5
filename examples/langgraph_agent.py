"""A LangChain agent whose conversation is live and durable, and whose payments wait for approval.

    python examples/langgraph_agent.py                  # A fake model, which needs no key.
    python examples/langgraph_agent.py PROVIDER:MODEL   # Any name that create_agent takes.

Run ``statebus serve --store chat.db`` beside it to watch.
"""

import sys
from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage

from statebus import blocking
from statebus.integrations.langgraph import live


class FakeModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def pay(amount: int) -> str:
    """Pay an amount in euros."""
    return f"Paid {amount} euros"


def main(model_name=None):
    call = {"name": "pay", "args": {"amount": 5}, "id": f"call_{uuid4().hex}"}
    fake = FakeModel(responses=[AIMessage("", tool_calls=[call]), AIMessage("It is paid.")])
    asking = HumanInTheLoopMiddleware({"pay": True})
    agent = live(create_agent(model_name or fake, [pay], middleware=[asking]), "chat.db")

    config = {"configurable": {"thread_id": "alice"}}
    output = agent.invoke({"messages": "Please pay 5 euros."}, config)

    # Any process could do this part, even after this one has ended.
    with blocking.StateBus("chat.db") as bus:
        session = bus.session("alice")
        while "__interrupt__" in output:
            for record in session.snapshot().open_calls:
                if record.status == "asking":
                    print(f"Approving {record.call.name} {dict(record.call.input)}")
                    session.approve(record.call)
            output = agent.invoke(None, config)
        print(output["messages"][-1].text)
        print(f"The session has {len(session.snapshot().messages)} messages.")


if __name__ == "__main__":
    main(*sys.argv[1:])
