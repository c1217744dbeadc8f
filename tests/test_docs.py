import re
import subprocess
import sys
from pathlib import Path

import pytest

import tierline
from tierline.config.resolve import from_file, resolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API = (ROOT / "docs/python-api.md").read_text()


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True)


def test_the_settings_reference_is_current():
    expected = python(ROOT / "scripts/settings_reference.py")
    assert (ROOT / "docs/settings-reference.md").read_text() == expected, "run `make docs`"


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_api_page_lists_every_public_name_and_its_example_runs():
    assert all(f"`{name}" in API for name in tierline.__all__)
    assert all(f"`{name}" in API for name in vars(tierline.LLM) if not name.startswith("_"))
    assert "Paris" in python("-c", re.search("```python\n(.*?)```", API, re.DOTALL)[1])


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.name)
def test_every_setting_of_an_example_applies(path):
    assert resolve(from_file(path)).not_applied() == {}
