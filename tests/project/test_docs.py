import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import xipc
from standins import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def programs_on(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(programs_on, PAGES)), ids=lambda page: page.stem)
def test_a_pages_programs_run_together_and_print_what_they_say(python, tmp_path, page):
    programs = {re.match(r"# (\w+\.py)\n", text)[1]: text for text in programs_on(page)}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
    with ThreadPoolExecutor(len(programs)) as pool:
        results = list(pool.map(python, programs))
    for text, result in zip(programs.values(), results, strict=True):
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout.splitlines() == re.findall(r"# prints (.*)", text)
    assert any(result.stdout for result in results)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"auto\w+:: xipc\.(.*)", (ROOT / "docs/api.md").read_text())
    tools = {name: getattr(xipc.integrations, name).__all__ for name in xipc.integrations.__all__}
    calls = [f"integrations.{tool}.{name}" for tool, names in tools.items() for name in names]
    assert sorted(listed) == sorted([*xipc.__all__, *calls])


def test_links_in_the_docs_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [heading.replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
