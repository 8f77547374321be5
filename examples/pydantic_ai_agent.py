"""A Pydantic AI agent whose conversation is live and durable, with a tool that needs an approval.

    python examples/pydantic_ai_agent.py --store chat.db --session alice

It runs on Pydantic AI's test model, unless --model names one such as openai:gpt-5.
Type a message a line, and Ctrl-D to leave. `statebus tail alice --store chat.db` follows along.
"""

import argparse
import sys

from pydantic_ai import Agent, DeferredToolRequests

from statebus.integrations.pydantic_ai import Live


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="chat.db")
    parser.add_argument("--session", default="alice")
    parser.add_argument("--model", default="test")
    args = parser.parse_args()

    agent = Agent(
        args.model,
        instructions="You are a helpful assistant. Be brief.",
        output_type=[str, DeferredToolRequests],
        capabilities=[Live(args.store)],
    )

    @agent.tool_plain(requires_approval=True)
    def save_note(text: str) -> str:
        """Save a note for the user."""
        return f"Saved {len(text)} characters."

    for line in filter(None, map(str.strip, sys.stdin)):
        output = agent.run_sync(line, conversation_id=args.session).output
        while isinstance(output, DeferredToolRequests):
            approvals = {
                call.tool_call_id: input(f"Allow {call.tool_name} {call.args}? [y/n] ") == "y"
                for call in output.approvals
            }
            results = output.build_results(approvals=approvals)
            result = agent.run_sync(conversation_id=args.session, deferred_tool_results=results)
            output = result.output
        print(output)


if __name__ == "__main__":
    main()
