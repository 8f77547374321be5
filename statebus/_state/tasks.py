"""The session's to-do list."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

from statebus._model.agent import Task
from statebus._model.values import check_name, wrong_type
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Root
from statebus._state.views import Lookup
from statebus.errors import InvalidValueError, NotFoundError
from statebus.events import TaskChanged


class TaskChanges(TypedDict, total=False):
    title: str
    status: str
    owner: str | None
    blocked_by: Sequence[str]
    description: str


def apply_changed(root: Root, event: TaskChanged) -> None:
    task = event.task
    root.tasks = root.tasks.delete(task.id) if event.deleted else root.tasks.put((task.id, task))


def _find(root: Root, task_id: str) -> Task:
    row = root.tasks.get(check_name(task_id, "task_id"))
    if row is None:
        raise NotFoundError(f"session {root.session_id!r} has no task {task_id!r}")
    return row[1]


def _check_links(root: Root, task: Task) -> None:
    """Refuse a blocker that does not exist, or that leads back to the task."""
    waiter = dict.fromkeys(task.blocked_by, task.id)
    unvisited = list(task.blocked_by)
    while unvisited:
        current = unvisited.pop()
        if current == task.id:
            cycle = [current, waiter[current]]
            while cycle[-1] != task.id:
                cycle.append(waiter[cycle[-1]])
            chain = " -> ".join(map(repr, reversed(cycle)))
            raise InvalidValueError(f"blocked_by would make a cycle: {chain}", "blocked_by")
        for blocker in _find(root, current).blocked_by:
            if blocker not in waiter:
                waiter[blocker] = current
                unvisited.append(blocker)


class TaskReader(Reader):
    __slots__ = ()

    @property
    def tasks(self) -> Mapping[str, Task]:
        """The to-do list by id, in the order of adding."""
        return Lookup(self._root.tasks)

    @property
    def ready_tasks(self) -> list[Task]:
        """The pending tasks whose blockers are all completed or cancelled."""
        tasks = self.tasks
        return [
            task
            for task in tasks.values()
            if task.status == "pending"
            and all(tasks[id].status in ("completed", "cancelled") for id in task.blocked_by)
        ]


class TaskWriter(Writer):
    __slots__ = ()

    def add_task(self, task: Task | str) -> Task:
        """Add a task, or one with this title. Adding the same one again does nothing."""
        task = Task(task) if isinstance(task, str) else task
        if type(task) is not Task:
            raise wrong_type("task", "a Task or a title", task)
        known = self._root.tasks.get(task.id)
        if known and known[1] != task:
            raise InvalidValueError(f"there is already a task {task.id!r}; use update_task()")
        return task if known else self._put_task(task)

    def update_task(self, task_id: str, **changes: Unpack[TaskChanges]) -> Task:
        """Change a task's title, status, owner, blocked_by or description."""
        if unknown := changes.keys() - TaskChanges.__optional_keys__:
            raise InvalidValueError(f"a task has no field {min(unknown)!r} that can be changed")
        old = _find(self._root, task_id)
        new = old.replace(**changes)
        return old if new == old else self._put_task(new)

    def remove_task(self, task_id: str) -> None:
        """Remove a task, and the links of those that it blocked."""
        task = _find(self._root, task_id)
        for _, other in self._root.tasks:
            if task.id in other.blocked_by:
                rest = [id for id in other.blocked_by if id != task.id]
                self._emit(TaskChanged, other.replace(blocked_by=rest))
        self._emit(TaskChanged, task, True)
        self._settle()

    def _put_task(self, task: Task) -> Task:
        _check_links(self._root, task)
        self._emit(TaskChanged, task)
        self._settle()
        return task
