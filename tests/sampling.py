"""A pytest plug-in that runs some of each test function's cases, by one of `OPTIONS`.

The choice depends on nothing but that function's parameters and markers, so it is the same on every
worker, and whichever files are named. Without one of those options, every case runs.
"""

import itertools
import zlib
from collections import defaultdict

import pytest
from hypothesis import is_hypothesis_test

OPTIONS = {
    "--quick": "run each value of each parameter, but not each mix, and no slow test",
    "--slow": "run each value of each parameter among the slow cases",
    "--interpreted": "run each value of each parameter among the cases for Triton's interpreter",
    "--rest": "run what --quick leaves out",
    "--sample": "run one case of each test function",
}
# Very many functions take these. Each gets some of the values, and together they get all.
ROTATED = {"sensitivity"}
LEFT_OUT = pytest.StashKey[int]()


def has_marker(case, *names):
    return any(map(case.get_closest_marker, names))


def rotation(cases):
    """Yield the cases in rounds, each of which has every value left, but for `ROTATED` ones.

    The next case is the one with the most values that are new to its round. Ties go by a checksum
    of the name, so that functions take different mixes of the parameters that they share.
    """
    ordered = sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))
    left = {case: values_of(case) for case in ordered}
    while left:
        unseen, chosen = set().union(*left.values()), []
        while not chosen or any(name not in ROTATED for name, _ in unseen):
            chosen.append(max(left, key=lambda case: len(left[case] & unseen)))
            unseen -= left.pop(chosen[-1])
        yield chosen


def values_of(case):
    """Plain values compare by their text. Others may be tensors, and go by identity."""
    return {
        (name, repr(value) if isinstance(value, str | int | float) else id(value))
        for name, value in case.callspec.params.items()
    }


def quick(cases):
    """Return the first round, or as many cases as a `quick_cases` marker asks for."""
    rounds = rotation(case for case in cases if not has_marker(case, "slow"))
    if marker := cases[0].get_closest_marker("quick_cases"):
        return list(itertools.islice(itertools.chain.from_iterable(rounds), *marker.args))
    return next(rounds, [])


def first_round(cases):
    return next(rotation(cases), [])


def slow(cases):
    return first_round(case for case in cases if has_marker(case, "slow"))


def sample(cases):
    """Return all cases that are about accelerators, and one other, unless it would take long."""
    kept = [case for case in cases if has_marker(case, "strict_only", "accelerator_only")]
    if is_hypothesis_test(cases[0].obj):
        return kept
    others = (case for case in cases if case not in kept and not has_marker(case, "unsampled"))
    return kept + first_round(others)[:1]


def select(items, option):
    functions = defaultdict(list)
    for item in items:
        is_interpreted = has_marker(item, "interpreted")
        if is_interpreted == (option == "--interpreted") and not has_marker(item, "compiled"):
            functions[item.nodeid.partition("[")[0]].append(item)
    choose = {"--sample": sample, "--slow": slow, "--interpreted": first_round}.get(option, quick)
    chosen = {case for cases in functions.values() for case in choose(cases)}
    return set(items) - chosen if option == "--rest" else chosen


def pytest_addoption(parser):
    for option, text in OPTIONS.items():
        parser.addoption(option, action="store_const", const=option, dest="sampling", help=text)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Choose among all cases, so that `-k` and `-m` only narrow the choice."""
    if not (option := config.getoption("sampling")):
        return (yield)
    chosen = select(items, option)
    yield
    left_out = [item for item in items if item not in chosen]
    items[:] = [item for item in items if item in chosen]
    config.hook.pytest_deselected(items=left_out)
    config.stash[LEFT_OUT] = getattr(config, "workeroutput", {})["left_out"] = len(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Only xdist's workers collect, and they report no deselected tests."""
    if count := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[LEFT_OUT] = count


def pytest_terminal_summary(terminalreporter, config):
    option = config.getoption("sampling")
    if (count := config.stash.get(LEFT_OUT, 0)) and option != "--rest":
        terminalreporter.line(
            f"{option} left out {count:,} cases. Without it they run, as in `make test-all`."
        )
