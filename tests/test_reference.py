"""Every public name has an example that runs, and a place in the reference."""

import doctest
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import rbpipe
import rbpipe.torchrl
from tests.test_interface import RECIPES, is_public

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PUBLIC = [
    *(f"rbpipe.{name}" for name in rbpipe.__all__),
    *(f"rbpipe.recipes.{name}" for name in RECIPES),
    "rbpipe.torchrl",
]


@pytest.fixture(autouse=True)
def _stop_ray():
    yield
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs_as_pasted(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = pkgutil.resolve_name(name).__doc__ or ""  # its own, and never a base class's
    # It gets none of its module's globals, so it has to import what it uses.
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, name, 0)
    assert "Example:" in docstring
    assert any(example.want for example in test.examples), "No example shows an output."
    assert not any(example.options.get(doctest.SKIP) for example in test.examples)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.FAIL_FAST)
    assert not runner.run(test, out=report.append).failed, "".join(report)


def test_no_example_in_the_package_goes_untested():
    files = (ROOT / "rbpipe").rglob("*.py")
    written = sum(file.read_text(encoding="utf-8").count(">>> ") for file in files)
    assert written == sum(pkgutil.resolve_name(name).__doc__.count(">>> ") for name in PUBLIC)


def test_every_public_method_and_property_has_a_docstring():
    lacking = {
        f"{owner.__name__}.{name}"
        for kind in filter(inspect.isclass, map(pkgutil.resolve_name, PUBLIC))
        for owner in kind.__mro__
        if owner.__module__.startswith("rbpipe.")
        for name, member in vars(owner).items()
        if inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)
        if is_public(name) and not member.__doc__
    }
    assert lacking == set()


def test_the_reference_has_each_public_name_once():
    pages = "\n".join(page.read_text() for page in REFERENCE.glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(PUBLIC)


def test_the_reference_lists_the_names_of_the_torchrl_layer():
    page = (REFERENCE / "torchrl.md").read_text()
    assert [name for name in rbpipe.torchrl.__all__ if f"`{name}`" not in page] == []


def test_the_recipes_that_the_manual_names_are_public():
    rows = re.findall(r"^\| `(\w+\.\w+)`", (ROOT / "docs" / "configs.md").read_text(), re.MULTILINE)
    assert rows
    assert set(rows) <= set(RECIPES)
