"""What each option selects, in a small project that uses the plug-in."""

import itertools
import re

import pytest

pytestmark = pytest.mark.cpu_only

TESTS = """
import pytest

@pytest.mark.parametrize("backend", "xyz")
@pytest.mark.parametrize(("mode", "cell"), [(m, c) for m in range(6) for c in "ab"])
def test_table(mode, cell, backend): pass

@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("a", range(3))
@pytest.mark.parametrize("b", range(3))
def test_counted(a, b): pass

@pytest.mark.parametrize("sensitivity", range(4))
def test_rotated(sensitivity): pass

@pytest.mark.parametrize("a", [[0], [1], pytest.param([2], marks=pytest.mark.slow)])
def test_partly_slow(a): pass

@pytest.mark.parametrize("a", [0, pytest.param(1, marks=pytest.mark.interpreted)])
def test_partly_interpreted(a): pass
"""


@pytest.fixture
def selected(pytester):
    """Return a function from options to the cases that they select, by test function."""
    pytester.makepyfile(test_it=TESTS)
    pytester.makeini("[pytest]\nmarkers =\n slow\n quick_cases\n interpreted")

    def collect(*options):
        run = pytester.inline_run("-p", "tests.sampling", "--collect-only", *options)
        items = run.getcall("pytest_collection_finish").session.items
        return {re.fullmatch(r"test_(\w+)\[(.*)]", item.name).groups() for item in items}

    return collect


def cases(selection, function):
    return sorted(case for name, case in selection if name == function)


def test_quick_has_each_value_in_the_fewest_cases(selected):
    table = cases(selected("--quick"), "table")
    assert len(table) == 6
    assert set(itertools.chain(*(case.split("-") for case in table))) == set("012345abxyz")


def test_markers_and_rotated_parameters_change_what_is_quick(selected):
    quick = selected("--quick")
    assert len(cases(quick, "rotated")) == 1
    assert len(cases(quick, "counted")) == 6
    assert cases(quick, "partly_slow") == ["a0", "a1"]
    assert cases(quick, "partly_interpreted") == ["0"]


def test_quick_and_the_rest_are_every_case_once(selected):
    quick, rest, everything = selected("--quick"), selected("--rest"), selected()
    assert (quick | rest, quick & rest, len(everything)) == (everything, set(), 36 + 9 + 4 + 3 + 2)


def test_slow_and_interpreted_cases_have_a_run_each(selected):
    assert selected("--slow") == {("partly_slow", "a2")}
    assert selected("--interpreted") == {("partly_interpreted", "1")}


def test_sample_has_one_case_of_each_function(selected):
    names = sorted(name for name, _ in selected("--sample"))
    assert names == ["counted", "partly_interpreted", "partly_slow", "rotated", "table"]


def test_keyword_only_narrows_the_choice(selected):
    expected = {(name, case) for name, case in selected("--quick") if "z" in case}
    assert selected("--quick", "-k", "z- or -z") == expected


def test_summary_says_how_many_were_left_out(selected, pytester):
    result = pytester.runpytest("-p", "tests.sampling", "--quick")
    result.assert_outcomes(passed=16, deselected=38)
    result.stdout.fnmatch_lines(["--quick left out 38 cases.*"])
