"""Deleting checkpoints, and every record that only they needed."""

from collections.abc import Collection

from statebus.integrations.langgraph._interning import Interner
from statebus.integrations.langgraph._records import (
    BODY,
    CHECKPOINT,
    HIDDEN,
    LIST,
    THREAD,
    VALUE,
    WRITES,
    Delta,
    Saved,
    Value,
    Writes,
    place_of,
)


class Pruner(Interner):
    def all_but_latest(self) -> list[str]:
        keys = sorted(self.keys(CHECKPOINT))
        latest = {key.split("/")[2]: key for key in keys}
        return sorted(set(keys) - set(latest.values()))

    def of_runs(self, run_ids: Collection[str]) -> list[str]:
        return [
            key
            for key, saved in self.all(CHECKPOINT).items()
            if str(self.serde.loads_typed(saved.metadata).get("run_id")) in run_ids
        ]

    def delete(self, doomed: Collection[str]) -> bool:
        """Returns whether there was anything to delete."""
        if not doomed:
            return False
        checkpoints = self.all((CHECKPOINT, HIDDEN, WRITES, LIST))
        gone = set(doomed)
        kept = {k: v for k, v in checkpoints.items() if k.startswith(CHECKPOINT) and k not in gone}
        channels = self._delta_channels()
        kept |= self._ancestors(kept, channels)
        used = set(kept)
        values = [value for saved in kept.values() for _, value in saved.values.values()]
        for key, saved in kept.items():
            writes = self._keep_writes(saved, channels if key.startswith(HIDDEN) else None)
            used |= writes.keys()
            values += [value for one in writes.values() for *_, value in one.items]
        self.need(apart := {value for value in values if isinstance(value, str)})
        used |= apart | {ref.key for value in values for ref in self.refs(value)}
        used |= self._keep_lists([found for value in values if (found := self.value(value))])
        everything = self.keys((CHECKPOINT, HIDDEN, WRITES, BODY, LIST, VALUE))
        thread_id = self.get(THREAD)
        for key, saved in kept.items():
            if key not in checkpoints:
                self.write(key, saved, [])
        self.state.delete_records([key for key in everything if key not in used])
        self.write(THREAD, thread_id, [])  # This has every saver drop its cache.
        return True

    def _delta_channels(self) -> set[str]:
        return {
            name
            for saved in self.all((CHECKPOINT, HIDDEN)).values()
            for name in self.serde.loads_typed(saved.metadata).get(
                "counters_since_delta_snapshot", ()
            )
        }

    def _ancestors(self, kept: dict[str, Saved], channels: set[str]) -> dict[str, Saved]:
        """Return, under hidden keys, those that a DeltaChannel of a kept checkpoint replays."""
        hidden, walked = {}, set()
        for saved in kept.values():
            written = self.serde.loads_typed(saved.checkpoint)["channel_versions"]
            for name in channels & written.keys() - saved.values.keys():
                for ancestor in self.ancestors(saved):
                    place = place_of(ancestor.namespace, ancestor.id)
                    if CHECKPOINT + place not in kept:
                        seeds = {k: v for k, v in ancestor.values.items() if k in channels}
                        hidden[HIDDEN + place] = ancestor._replace(values=seeds)
                    if name in ancestor.values or (name, place) in walked:
                        break
                    walked.add((name, place))
        return hidden

    def _keep_writes(self, saved: Saved, channels: set[str] | None) -> dict[str, Writes]:
        """Return a checkpoint's writes, cut down to those that these channels replay, if given."""
        keys = self.thread.folders.get(f"{WRITES}{place_of(saved.namespace, saved.id)}/", ())
        records: dict[str, Writes] = {key: self.get(key) for key in keys}
        if channels is None:
            return records
        kept, seen = {}, set()
        for key, old in records.items():
            # Of the writes that a task has made more than once, only the first counts.
            items = [i for i in old.items if i[1] in channels and (old.task_id, i[0]) not in seen]
            seen |= {(old.task_id, index) for index, *_ in old.items}
            if items:
                kept[key] = old._replace(items=items)
                if items != old.items:
                    self.write(key, kept[key], [])
        return kept

    def _keep_lists(self, values: list[Value]) -> set[str]:
        """Return the lists in these values, and store whole each one whose base is going."""
        keys = {hole.refs for value in values for hole in value.holes if isinstance(hole.refs, str)}
        loose = [key for key in keys if (base := self.get(key).base) and base not in keys]
        for key in loose:
            self.write(key, Delta(None, 0, 0, self.listed(key)), [])
        return keys
