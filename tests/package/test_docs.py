"""The README and the manual: their code runs, their links work, and their tables are current."""

import doctest
import inspect
import os
import re
import subprocess
import sys

import jax
import pytest

import jax_halfops as ho
from benchmarks import report
from package.documents import FENCED, PAGES, python_blocks


def prose(path):
    return FENCED.sub("", path.read_text("utf-8"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [name for name in PAGES if python_blocks(name)])
def test_a_page_runs_from_top_to_bottom(name, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(name)), "utf-8")
    environment = dict(os.environ)
    if "JAX_NUM_CPU_DEVICES=8" in prose(PAGES[name]):
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-W", "error::DeprecationWarning", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ho.__all__)
def test_a_public_docstring_has_an_example_that_runs(name):
    names = {"ho": ho, "jax": jax, "jnp": jax.numpy}
    (example,) = doctest.DocTestFinder(recurse=False).find(getattr(ho, name), globs=names)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    page = PAGES[name]
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_one_page_lists_the_whole_api_with_its_leading_arguments():
    listed = dict(
        re.findall(r"^\| \[`(\w+)\(?([\w, ]*)\)?`\]", prose(PAGES["api.md"]), re.MULTILINE)
    )
    assert sorted(listed) == sorted(ho.__all__)
    for name, arguments in listed.items():
        assert ", ".join(inspect.signature(getattr(ho, name)).parameters).startswith(arguments)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/(\w+\.md)", prose(PAGES["README.md"])))
    assert listed == {path.name for path in report.ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("name", [name for name in PAGES if "<!--" in prose(PAGES[name])])
def test_the_tables_are_those_of_the_committed_results(name):
    page = PAGES[name]
    assert report.refreshed(page) == page.read_text("utf-8"), "run python -m benchmarks.report"
