"""How large one JSON text may be: a line, a whole document, or a row of a database."""

MAX_CHARACTERS = 128 * 2**20
MAX_VALUES = 10_000_000
#: The limits as an error names them.
SIZE_LIMIT, VALUE_LIMIT = f"{MAX_CHARACTERS // 2**20} MiB", f"{MAX_VALUES:,} values"


def has_too_many_values(text: str) -> bool:
    """Estimate without parsing, since parsed values take far more memory than their text."""
    return len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES
