"""Gives each file outside docs/ that the manual links to a page of the site.

So a link such as `../examples/app.py` works both on a repository host and in the site. A link to a file that
does not exist is left alone, and fails the strict build.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_DOCS = Path(__file__).resolve().parent.parent
_ROOT = _DOCS.parent
_FOLDER = "repository"  # where those pages lie in the site
_TARGET = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    unread = list(files.documentation_pages())
    while unread:
        page = unread.pop()
        for target in _TARGET.findall(page.content_string):
            path = (_source_folder(page.src_uri) / target).resolve()
            if _is_in_repository(path) and files.get_file_from_path(_site_path(path)) is None:
                added = File.generated(config, _site_path(path), content=_as_markdown(path))
                files.append(added)
                unread.append(added)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def within_site(target: re.Match[str]) -> str:
        path = (_source_folder(page.file.src_uri) / target[0]).resolve()
        if not _is_in_repository(path):
            return target[0]
        return os.path.relpath(_site_path(path), Path(page.file.src_uri).parent)

    return _TARGET.sub(within_site, markdown)


def _is_in_repository(path: Path) -> bool:
    return path.is_file() and path.is_relative_to(_ROOT)


def _site_path(path: Path) -> str:
    if path.is_relative_to(_DOCS):
        return path.relative_to(_DOCS).as_posix()
    return f"{_FOLDER}/{path.relative_to(_ROOT).as_posix().removesuffix('.md')}.md"


def _source_folder(site_path: str) -> Path:
    """The folder of the repository that a page's links start from."""
    folder = Path(site_path).parent
    return _ROOT / folder.relative_to(_FOLDER) if folder.is_relative_to(_FOLDER) else _DOCS / folder


def _as_markdown(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"# {path.relative_to(_ROOT).as_posix()}\n\n````{path.suffix[1:]}\n{text}\n````\n"
