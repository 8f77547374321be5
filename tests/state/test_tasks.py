import pytest

from statebus import AppState, Task
from statebus.errors import InvalidValueError, NotFoundError


@pytest.fixture
def state():
    state = AppState("s")
    state.add_task(Task("Plan", id="plan"))
    state.add_task(Task("Build", id="build", blocked_by=["plan"], owner="agent"))
    state.add_task(Task("Ship", id="ship", blocked_by=["build"]))
    return state


def ready(state):
    return [task.id for task in state.ready_tasks]


def test_a_task_is_ready_once_its_blockers_are_done(state):
    assert ready(state) == ["plan"]
    state.update_task("plan", status="in_progress")
    assert ready(state) == []
    state.update_task("plan", status="completed")
    assert ready(state) == ["build"]


@pytest.mark.parametrize(
    ("blocker", "cycle"), [("ship", "'plan' -> 'ship' -> 'build' -> 'plan'"), ("plan", "'plan'$")]
)
def test_a_cycle_is_refused_and_shown(state, blocker, cycle):
    with pytest.raises(InvalidValueError, match=cycle):
        state.update_task("plan", blocked_by=[blocker])
    assert state.seq == 3


def test_removing_a_task_unblocks_those_that_waited(state):
    state.remove_task("build")
    assert (list(state.tasks), ready(state)) == (["plan", "ship"], ["plan", "ship"])


def test_unknown_tasks_fields_and_statuses_are_refused(state):
    with pytest.raises(NotFoundError, match="no task 'nothing'"):
        state.add_task(Task("Wait", blocked_by=["nothing"]))
    with pytest.raises(InvalidValueError, match="no field 'id'"):
        state.update_task("plan", id="other")
    with pytest.raises(InvalidValueError, match="status"):
        state.update_task("plan", status="done")
    with pytest.raises(InvalidValueError, match="update_task"):
        state.add_task(Task("Another", id="plan"))
