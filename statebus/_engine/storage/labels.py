"""A session's metadata as a store keeps it: a copy, and labels to list by."""

from collections.abc import Mapping
from typing import Any

from statebus._model.data import BAD_SHAPE
from statebus._model.json import dump_json, load_tagged
from statebus._model.tags import tag, untag
from statebus._model.values import EMPTY
from statebus._state.subscribers import logger
from statebus.stores import Listing


def stored_metadata(metadata: Mapping[str, Any], need: str | None) -> tuple[bytes, list[str]]:
    """Return the copy, and the session's labels. What it needs of a worker is one too."""
    labels = [*scalar_labels(metadata), *map(fork_label, ancestors_of(metadata))]
    return dump_json(tag(metadata)).encode(), [*labels, need] if need else labels


def ancestors_of(metadata: Mapping[str, Any]) -> list[str]:
    """Return the ids of the sessions that a fork descends from, the nearest first."""
    parent, earlier = metadata.get("forked_from"), metadata.get("fork_ancestors")
    ids = [parent.get("session_id")] if isinstance(parent, dict) else []
    ids += earlier if isinstance(earlier, list) else []
    return [id for id in ids if isinstance(id, str)]


def fork_label(ancestor: str) -> str:
    return "fork" + labels_of({"": ancestor})[0][4:]


def metadata_of(listing: Listing) -> Mapping[str, Any]:
    try:
        return untag(load_tagged(listing.metadata)) if listing.metadata else EMPTY
    except BAD_SHAPE:
        # It is only a copy of what the log holds, and must not hide the other sessions.
        logger.warning("the listed metadata of session %r is damaged", listing.session_id)
        return EMPTY


def scalar_labels(metadata: Mapping[str, Any]) -> list[str]:
    """Return a label for each key that has a scalar."""
    scalars = {key: value for key, value in metadata.items() if not isinstance(value, dict | list)}
    return labels_of(scalars)


def labels_of(scalars: Mapping[str, Any]) -> list[str]:
    import hashlib

    pairs = (dump_json([key, tag(value)]).encode() for key, value in scalars.items())
    return [hashlib.sha256(pair).hexdigest()[:32] for pair in pairs]


def fork_point(listing: Listing | None) -> int:
    """Return the seq at which a session was forked, as its metadata has it, or else 0."""
    try:
        return int(load_tagged((listing and listing.metadata) or b"{}")["forked_from"]["seq"])
    except BAD_SHAPE:
        return 0
