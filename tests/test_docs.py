"""The manual's links lead somewhere, and the files that it names exist."""

import re
from pathlib import Path

import pytest

from benchmarks.support import present, results

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), results.PUBLISHED / "README.md"])
SOURCE_PATH = r"(?:ucm|csrc|tests|benchmarks|deploy|examples|scripts)/[a-z0-9_./-]+"
DOCS_PAGE = r"\bdocs/[\w/-]+\.md"
TEXT = (".py", ".cpp", ".h", ".cu", ".yaml", ".json")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target).lower(), flags=re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@each_page
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@each_page
def test_every_named_file_exists(page):
    paths = re.findall(f"`({SOURCE_PATH})`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_that_the_code_names_exists():
    folders = ("ucm", "csrc", "benchmarks", "deploy", "examples")
    files = [file for name in folders for file in (ROOT / name).rglob("*") if file.suffix in TEXT]
    named = {(page, file) for file in files for page in re.findall(DOCS_PAGE, file.read_text())}
    assert named and [pair for pair in named if not (ROOT / pair[0]).exists()] == []


def test_the_tables_of_figures_show_the_published_results():
    for page, text in present.pages(results.published()).items():
        assert page.read_text() == text, "run `make bench ARGS=--publish`"


@pytest.mark.parametrize("way", ["out", "back"])
def test_the_way_of_a_page_names_each_file_once_with_a_function_of_it(way):
    text = (ROOT / "docs/architecture.md").read_text()
    table = text.partition(f"| Step on the way {way} |")[2].partition("\n\n")[0]
    steps = re.findall(rf"\| `({SOURCE_PATH})` \| `(\w+)` \|$", table, flags=re.MULTILINE)
    assert len(dict(steps)) == len(steps) == table.count("\n") - 1 > 0
    for path, function in steps:
        assert re.search(rf"(def |::|size_t ){function}\(", (ROOT / path).read_text()), path
