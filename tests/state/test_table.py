"""The persistent collections, against plain ones, with old versions kept and branched from."""

import random
import sys
import threading

import pytest

from statebus._state.table import Table
from statebus._state.vector import Vector


@pytest.mark.parametrize("seed", range(4))
def test_every_version_of_a_vector_stays_as_it_was(seed):
    rng = random.Random(seed)
    versions = [(Vector.empty(), [])]
    for step in range(300):
        vector, items = rng.choice(versions[-4:] if rng.random() < 0.8 else versions)
        roll = rng.random()
        if roll < 0.2 and items:
            index = rng.randrange(len(items))
            vector, items = vector.set(index, step), [*items[:index], step, *items[index + 1 :]]
        elif roll < 0.3:
            size = rng.choice([rng.randint(0, len(items)), len(items) // 32 * 32])
            vector, items = vector.first(size), items[:size]
        else:
            more = [object() for _ in range(rng.choice([1, 31, 32, 33, 400]))]
            for item in more:
                vector = vector.append(item)
            items = items + more
        versions.append((vector, items))
    for vector, items in versions:
        assert list(vector) == [vector.at(index) for index in range(vector.size)] == items


def test_a_vector_grows_past_three_levels():
    vector = Vector.empty()
    for number in range(40_000):
        vector = vector.append(number)
    assert list(vector.set(33_000, -1)) == [*range(33_000), -1, *range(33_001, 40_000)]


@pytest.mark.parametrize("seed", range(4))
def test_every_version_of_a_table_stays_as_it_was(seed):
    rng = random.Random(seed)
    keys = [f"k{number}" for number in range(50)]
    versions = [(Table.of(), {})]
    for step in range(2000):
        table, model = rng.choice(versions[-3:] if rng.random() < 0.95 else versions)
        key = rng.choice(keys)
        if rng.random() < 0.6:
            versions.append((table.put((key, step)), model | {key: step}))
        else:
            versions.append((table.delete(key), {k: v for k, v in model.items() if k != key}))
    for table, model in versions:
        assert (list(table), len(table)) == (list(model.items()), len(model))
        assert [table.get(key) for key in keys] == [
            (key, model[key]) if key in model else None for key in keys
        ]


def test_threads_that_branch_from_one_version_do_not_see_each_other():
    bases = [Table.of([("base", number)]) for number in range(3000)]
    branches = {name: [] for name in "abcd"}

    def branch(name):
        branches[name] += [base.add((name, 0)).add(("shared", name)) for base in bases]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=branch, args=(name,)) for name in branches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    for name, tables in branches.items():
        assert {tuple(table)[1:] for table in tables} == {((name, 0), ("shared", name))}
        assert {table.get("shared") for table in tables} == {("shared", name)}


@pytest.mark.parametrize("seed", range(4))
def test_a_table_with_holes_is_indexed_as_if_it_had_none(seed):
    rng = random.Random(seed)
    versions = [(Table.of(), [])]
    for step in range(1500):
        table, keys = rng.choice(versions[-2:] if rng.random() < 0.98 else versions)
        roll, key = rng.random(), f"k{step % 400}"
        if roll < 0.65 and key not in keys:
            versions.append((table.add((key, step)), [*keys, key]))
        elif keys and roll < 0.99:
            key = rng.choice(keys)
            versions.append((table.delete(key), [other for other in keys if other != key]))
        elif keys:
            index = rng.randrange(len(keys))
            versions.append((table.before(keys[index]), keys[:index]))
    for table, keys in versions:
        assert [table.rows.at(index)[0] for index in range(len(table))] == keys
        assert [table.place(key) for key in [*keys, "absent"]] == [*range(len(keys)), -1]


def test_a_deletion_leaves_the_other_rows_where_they_are():
    table = Table.of((f"k{number}", number) for number in range(1000))
    assert table.delete("k0").delete("k500")._places is table._places
