import pkgutil
import re
import subprocess
from pathlib import Path

import pytest

import alignloss
import documents
from alignloss import paths
from systems import needs_cc


@pytest.mark.parametrize("program", documents.programs("numpy"))
def test_example(program, tmp_path):
    documents.run(program, tmp_path)


@pytest.mark.parametrize(
    "function",
    documents.public_names("alignloss", "alignloss.reference", "alignloss.plot", "alignloss.paths"),
)
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)


def test_no_example_goes_unrun():
    for page, block in documents.blocks("python"):
        assert block.split()[0] == "import" and block.split()[1] in documents.FIRST_IMPORTS, page


def test_the_reference_has_every_public_module():
    pages = "".join(page.read_text(encoding="utf-8") for page in documents.PAGES)
    package = Path(alignloss.__file__).parent
    public = {
        x.name for x in pkgutil.iter_modules([package]) if not x.name.startswith(("_", "lib"))
    }
    assert public <= set(re.findall(r"^::: alignloss\.(\w+)$", pages, re.M))


@needs_cc
def test_the_c_example(tmp_path):
    ((_, source),) = documents.blocks("c")
    (tmp_path / "example.c").write_text(source)
    flags = (f"-I{paths.header().parent}", paths.library(), f"-Wl,-rpath,{paths.library().parent}")
    subprocess.run(["cc", "-Wall", "-Werror", "example.c", *flags], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]) == b"0.2877\n"


@pytest.mark.parametrize("page", documents.PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
