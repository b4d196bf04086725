"""The manual's tables of settings are those that docs/tables.py writes from the source."""

import runpy
from pathlib import Path

import pytest

TABLES = runpy.run_path(str(Path(__file__).parents[1] / "docs/tables.py"))
TEXTS = {page: page.read_text("utf-8") for page in TABLES["PAGES"]}
WITH_TABLES = [page for page, text in TEXTS.items() if "<!-- settings" in text]


@pytest.mark.parametrize("page", WITH_TABLES, ids=lambda page: page.name)
def test_a_page_is_up_to_date(page):
    text = TEXTS[page]
    assert len(TABLES["TABLE"].findall(text)) == text.count("<!-- settings"), "a marker is broken"
    assert text == TABLES["up_to_date"](text), "run python docs/tables.py"


@pytest.mark.parametrize("group", ["LogSpec", "FitSettings", "LearnSettings", "TrainSettings"])
def test_every_setting_has_a_row_on_some_page(group):
    tables = "".join(found[0] for found in TABLES["TABLE"].finditer("\n".join(TEXTS.values())))
    names = TABLES["CLASSES"][group].model_fields
    assert [name for name in names if f"| `{name}` |" not in tables] == []


def test_a_stale_table_is_rewritten_and_the_prose_kept():
    stale = (
        "Before\n\n<!-- settings: Budget but trials steps -->\n| `old` |\n<!-- end -->\n\nAfter\n"
    )
    lines = TABLES["up_to_date"](stale).splitlines()
    assert (lines[0], lines[-1]) == ("Before", "After")
    assert [line.split("`")[1] for line in lines if "`" in line] == ["evaluation_episodes"]
