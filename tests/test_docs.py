"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

import support_page
from opreg import registry
from opreg.runtime.dispatch.state import state
from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs(page, scratch_registry):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), namespace := {"__name__": "manual"})
    assert "torch" in namespace


def test_the_page_of_what_runs_where_is_what_the_backends_claim():
    """If a change is meant, run `make declines` and read the difference."""
    assert support_page.PAGE.read_text(encoding="utf-8") == support_page.text()


def test_the_example_config_loads(scratch_registry, tmp_path):
    (text,) = blocks(ROOT / "docs" / "configuration.md", "toml")
    (tmp_path / "example.toml").write_text(text)
    registry.configure(tmp_path / "example.toml")
    assert state.policy()["prefer"] == ("triton",)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
