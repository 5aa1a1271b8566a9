import re
import subprocess

import pytest

import documents
from alignloss import paths


@pytest.mark.parametrize("program", documents.programs("numpy"))
def test_example(program, tmp_path):
    documents.run(program, tmp_path)


def test_the_c_example(tmp_path):
    ((_, source),) = documents.blocks("c")
    (tmp_path / "example.c").write_text(source)
    flags = (f"-I{paths.header().parent}", paths.library(), f"-Wl,-rpath,{paths.library().parent}")
    subprocess.run(["cc", "-Wall", "-Werror", "example.c", *flags], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]) == b"0.2877\n"


@pytest.mark.parametrize("page", documents.PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
