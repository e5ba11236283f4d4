"""`pytest --full`, and the marker of the exhaustive tests that only it runs.

`@pytest.mark.full` leaves a test to `--full`. With `but=["float32-*"]`, the parameters whose ids
match a pattern stay in the default run. A test that is named as `file.py::test` always runs.
"""

from fnmatch import fnmatchcase

import pytest

LEFT_OUT = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the exhaustive sweeps")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Takes the marker off the parameters that stay, so that `-m full` selects just the others."""
    items = yield
    for item in items if isinstance(items, list) else []:
        for marker in [marker for marker in item.own_markers if marker.name == "full"]:
            patterns = marker.kwargs.get("but", [])
            for pattern in patterns:
                if not any(fnmatchcase(other.callspec.id, pattern) for other in items):
                    pytest.fail(f"{item.originalname} has no parameters like {pattern!r}", False)
            if any(fnmatchcase(item.callspec.id, pattern) for pattern in patterns):
                item.own_markers.remove(marker)
    return items


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("full"):
        return
    named = [argument.partition("::") for argument in config.args if "::" in argument]
    named = {config.invocation_params.dir.joinpath(file).resolve() for file, _, _ in named}
    kept, left_out = [], []
    for item in items:
        is_left_out = item.get_closest_marker("full") and item.path.resolve() not in named
        (left_out if is_left_out else kept).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)
    config.stash[LEFT_OUT] = len(left_out)
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = len(left_out)


def pytest_testnodedown(node):
    """Under xdist, only the workers collect."""
    if left_out := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[LEFT_OUT] = left_out


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(LEFT_OUT, 0):
        terminalreporter.write_line(f"--full would add {left_out} test{'s' * (left_out > 1)}")
