"""The small chat example, with a model that never finishes its reply to "hold"."""

import anyio

from examples import fastapi_chat

app, _scripted = fastapi_chat.app, fastapi_chat.model


async def model(window, reply):
    if window[-1].text == "hold":
        await reply.text("Holding")
        await anyio.sleep_forever()
    await _scripted(window, reply)


fastapi_chat.model = model
