import re
import runpy
from pathlib import Path

import pytest

from jaxft.config import loading

ROOT = Path(__file__).parents[2]
PAGES = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)


def test_the_documented_keys_are_the_schemas():
    script = runpy.run_path(str(ROOT / "scripts/write_config_doc.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/write_config_doc.py"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


@PAGES
def test_links_lead_to_a_page_and_its_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text())
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)]


@PAGES
def test_every_key_that_is_named_exists(page):
    configs = (loading.load_config(recipe, {})[1] for recipe in ("multitask", "long_context"))
    known = {name for config in configs for name in loading.flatten(loading.to_json(config))}
    sections = "|".join({name.partition(".")[0] for name in known if "." in name} - {"tasks"})
    pattern = rf"(?:--config\.|`)((?:{sections}|tasks\.(?:bird|sft|text))(?:\.[a-z_]+)+)"
    named = {
        name for name in re.findall(pattern, page.read_text()) if not re.search(r"\.(json|pid|log)$", name)
    }
    assert not named - known
