from statebus import Message, Source, Usage
from statebus.stores import store_for


def answer(text, tokens=(1000, 100), model="gpt-4o", provider="openai", **options):
    source = Source("model", provider=provider, model=model)
    usage = tokens if isinstance(tokens, Usage) else Usage(*tokens)
    return Message.assistant(text, source=source, usage=usage, **options)


async def found(catalog, query, **filters):
    """Return the ids of the messages that match, once the catalog has caught up."""
    await catalog.bus.drain()
    return [hit.message_id for hit in await catalog.search(query, **filters)]


async def spent(catalog, *by, **filters):
    """Return each group's input tokens, once the catalog has caught up."""
    await catalog.bus.drain()
    totals = await catalog.usage(by, **filters)
    return {tuple(total.group.values()): total.usage.input_tokens for total in totals}


def _named(database, sql):
    schema = f'"{database.schema}".' if database.schema else ""
    return sql.replace("{t}", f"{schema}statebus_catalog_")


async def rows(where, sql):
    """Query the tables as another program would."""
    async with store_for(where).sql_database() as database:
        return await database.read(_named(database, sql))


async def change(where, *statements):
    async with store_for(where).sql_database() as database:
        await database.write([(_named(database, sql), ()) for sql in statements])


def tables(where):
    names = ["meta", "sessions", "metadata", "messages", "tool_calls", "usage"]
    return names if where.startswith("postgres") else [*names, "words"]


async def everything(where):
    """Return all that the tables and the index hold, as text."""
    return repr([await rows(where, f"SELECT * FROM {{t}}{name}") for name in tables(where)])


async def contents(where):
    queries = [
        "SELECT session_id, seq, message_id, at, role, model, tokens, text FROM {t}messages",
        "SELECT * FROM {t}tool_calls",
        "SELECT * FROM {t}usage",
    ]
    return [sorted(await rows(where, query), key=repr) for query in queries]
