"""The public names and signatures, which later releases may add to but must keep.

After adding one, run ``python -m tests.api.test_surface`` and review the change to surface.txt.
"""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import statebus
import statebus.values

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
#: Classes that are public for annotations. Their constructors are not.
HANDED_OUT = {
    "Feed",
    "Link",
    "Pending",
    "Reply",
    "Run",
    "RunReply",
    "RunningTool",
    "Session",
    "Stream",
    "Subscriber",
    "Subscription",
    "Turn",
}


def public_modules(package=statebus):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def exported(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    return sorted(
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and getattr(value, "__module__", None) in (module.__name__, "blinker.base")
        and (module is statebus.signals or not inspect.ismodule(value))
        and name != "Namespace"
    )


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    simple = (str, int, float, tuple, type(None))
    bare = [
        p.replace(
            annotation=p.empty,
            default=p.default
            if p.default is p.empty or type(p.default) in (*simple, bool)
            else ...,
        )
        for p in found
        if p.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("statebus")]
    names = {name for base in ours for name in vars(base)}
    return sorted(name for name in names if not name.startswith(("_", "test_")))


def surface():
    for module in public_modules():
        for name in exported(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_callable = inspect.isclass(value) or inspect.isroutine(value)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            bases = f" < {', '.join(b.__name__ for b in value.__bases__)}" if is_error else ""
            is_callable &= name not in HANDED_OUT
            yield path + (bases or (parameters(value) if is_callable else ""))
            for member in members(value) if inspect.isclass(value) else ():
                attribute = getattr(value, member)
                is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
                yield f"    .{member}{parameters(attribute) if is_method else ''}"


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == (HERE / "surface.txt").read_text("utf-8").splitlines()


def test_the_top_level_stays_small():
    assert len(statebus.__all__) <= 44


def test_every_error_is_a_statebus_error():
    errors = [getattr(statebus.errors, name) for name in exported(statebus.errors)]
    assert errors and all(issubclass(error, statebus.StateBusError) for error in errors)


def test_the_reference_names_everything():
    words = set(re.findall(r"\w+", (ROOT / "docs/reference/api.md").read_text("utf-8")))
    core = (statebus, statebus.events, statebus.errors, statebus.values)
    names = {name for module in core for name in exported(module)}
    for cls in ("StateBus", "Session", "Turn", "Reply", "AppState", "ImmutableState", "Message"):
        names |= set(members(getattr(statebus, cls)))
    assert names - words == set()


def test_importing_loads_no_optional_dependency():
    code = "import statebus, statebus.plugins, statebus.formats.anthropic, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    optional = {"click", "rich", "starlette", "uvicorn", "psycopg", "redis", "cattrs", "trio"}
    assert {name.partition(".")[0] for name in loaded} & (optional | {"opentelemetry"}) == set()


@pytest.mark.timeout(900)  # mypy takes a minute or two to read the frameworks' own types.
@pytest.mark.parametrize("name", ["user_code.py", "user_frameworks.py"])
def test_user_code_passes_mypy_strict(tmp_path, name):
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", tmp_path]
    done = subprocess.run(
        [*command, "--follow-imports=silent", HERE / name],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    (HERE / "surface.txt").write_text("\n".join(surface()) + "\n", "utf-8")
