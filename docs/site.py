"""MkDocs hooks that bring in the files outside docs/, so that links work here and in a clone."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE = ("*.md", "LICENSE", "examples/*.py", "tests/fixtures/README.md")


def on_files(files: Any, config: Any) -> None:
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        files.append(File.generated(config, str(path.relative_to(ROOT)), abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    is_outside = (ROOT / page.file.src_uri).exists()
    if not is_outside and "/" in page.file.src_uri:
        return markdown
    return re.sub(r"\]\(docs/" if is_outside else r"\]\(\.\./", "](", markdown)
