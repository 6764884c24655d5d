import csv
import re
import runpy
from pathlib import Path

import pytest

from bench import rows

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
MACHINE = ["date", "processor", "threads", "torch", "commit"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def resolves(folder, link, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.fixture
def tool():
    return runpy.run_path(str(ROOT / "tools" / "make_doc_tables.py"))


def test_the_pages_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((.*?)\)", prose(page))]
    local = [(page, link) for page, link in links if "://" not in link]
    assert local
    assert [(p.name, link) for p, link in local if not resolves(p.parent, link, p)] == []


def test_the_pages_that_the_code_names_exist():
    folders = "bench", "clkernels", "csrc", "papers", "python", "tools"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.*")]
    sources = [
        file for file in files if file.suffix in (".py", ".h", ".cpp", ".cu", ".sh", ".yaml")
    ]
    named = [
        (file.name, link)
        for file in sources
        for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", file.read_text("utf-8"))
    ]
    assert named
    assert [(name, link) for name, link in named if not resolves(ROOT, link)] == []


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"](docs/{p.name})" not in readme] == []


def test_the_tables_show_the_committed_rows(tool):
    texts = [page.read_text("utf-8") for page in tool["pages"]()]
    assert [tool["filled"](text) for text in texts] == texts, "run tools/make_doc_tables.py"
    assert {found[1] for found in tool["MARKED"].findall("".join(texts))} == tool["TABLES"].keys()


def test_the_readmes_accuracy_is_the_committed_one(tool):
    row = tool["latest"]("split_mnist", options="--preset mnist-derpp-500")
    assert tool["with_spread"](row, "class_il") in prose(ROOT / "README.md")


def test_a_table_takes_the_last_row_of_its_processor(tool, tmp_path):
    lines = ["AMD EPYC Zen 5,3,2.0", "AMD EPYC Zen 5,3,2.1", "AMD EPYC Zen 5,1,7", "Xeon,3,9"]
    (tmp_path / "runs.csv").write_text("\n".join(["processor,rounds,ratio", *lines]))
    tool["timed"].__globals__["RESULTS"] = tmp_path
    assert tool["timed"]("runs")["ratio"] == "2.1"
    with pytest.raises(LookupError, match=r"runs\.csv has no row"):
        tool["timed"]("runs", ratio="9")


@pytest.mark.parametrize("file", sorted(rows.RESULTS.glob("*.csv")), ids=lambda file: file.stem)
def test_each_file_of_results_names_its_processor_and_version(file):
    head, *body = csv.reader(file.read_text("utf-8").splitlines())
    assert "processor" in head
    assert {"torch", "commit"} & set(head)
    assert {len(row) for row in body} == {len(head)}


def test_a_table_adds_rows_and_refuses_other_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rows, "RESULTS", tmp_path)
    rows.Table().add(candidate=1)
    assert not list(tmp_path.iterdir())
    rows.Table("study").add(method="a, b", score="1.50")
    rows.Table("study").add(threads=7, method="c", score="2.00")
    with pytest.raises(ValueError, match="other columns"):
        rows.Table("study").add(method="d")
    first, second = csv.DictReader((tmp_path / "study.csv").read_text("utf-8").splitlines())
    assert list(first) == [*MACHINE, "method", "score"]
    assert (first["method"], first["score"], second["threads"]) == ("a, b", "1.50", "7")
    assert first["processor"] == rows.processor()
    assert "| a, b | 1.50 |" in capsys.readouterr().out
