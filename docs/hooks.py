"""MkDocs hooks, so that one text reads well both in the repository and as a site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINKED = ("examples/**/*.py", "examples/**/*.toml", "results/*/*.csv", "results/*/*.png")


def on_files(files, config):
    for page, source in (("index.md", "README.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        content = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=content))
    for path in (path for pattern in LINKED for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, **context):
    return re.sub(r"\]\(((?:\.\./)*)\.\./(examples|results)/", r"](\1\2/", markdown)
