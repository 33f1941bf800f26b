import re
import runpy
from pathlib import Path

import pytest

from jaxft.__main__ import COMMANDS, TOOLS
from jaxft.config import loading
from jaxft.config.keys import field_defaults
from jaxft.tasks.bird import BirdTask
from jaxft.tasks.sft import SftTask
from jaxft.tasks.text import TextTask

ROOT = Path(__file__).parents[2]
PAGES = pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def test_the_documented_keys_are_the_schemas():
    script = runpy.run_path(str(ROOT / "scripts/write_config_doc.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/write_config_doc.py"


@pytest.mark.parametrize(
    ("name", "task", "page"),
    [
        ("bird", BirdTask, "text-to-sql.md"),
        ("sft", SftTask, "your-data.md"),
        ("text", TextTask, "your-data.md"),
    ],
)
def test_a_tasks_table_has_exactly_its_keys(name, task, page):
    text = (ROOT / "docs" / page).read_text()
    table = text.partition(f"| key under `tasks.{name}` |")[2].partition("\n\n")[0]
    first_cells = " ".join(re.findall(r"(?m)^\|([^|]*)", table))
    assert set(re.findall(r"`(\w+)`", first_cells)) == field_defaults(task).keys() - {"weight", "prefix"}


def test_the_reference_names_every_command():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in COMMANDS | TOOLS if f"{name}`" not in page] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_source_points_to_pages_that_exist():
    files = [ROOT / "pyproject.toml", *ROOT.glob("jaxft/**/*.py"), *ROOT.glob("scripts/*.*")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@PAGES
def test_links_lead_to_a_file_and_its_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_source_files_that_the_manual_names_exist():
    text = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    named = set(re.findall(r"[` ]((?:[a-z_]+/)+[a-z_0-9]+\.(?:py|sh|sql))\b", text))
    missing = [name for name in named if not (ROOT / name).exists() and not (ROOT / "jaxft" / name).exists()]
    assert named and missing == []


@PAGES
def test_every_key_that_is_named_exists(page):
    configs = (loading.load_config(recipe, {})[1] for recipe in ("multitask", "long_context"))
    known = {name for config in configs for name in loading.flatten(loading.to_json(config))}
    sections = "|".join({name.partition(".")[0] for name in known if "." in name} - {"tasks"})
    pattern = rf"(?:--config\.|`)((?:{sections}|tasks\.(?:bird|sft|text))(?:\.[a-z_]+)+)"
    named = {
        name for name in re.findall(pattern, page.read_text()) if not re.search(r"\.(json|pid|log)$", name)
    }
    gone = set(re.findall(r"`([\w.]+)` is gone", page.read_text())) if page.name == "CHANGELOG.md" else set()
    assert named - known == named & gone
