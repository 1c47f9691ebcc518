"""The hooks that MkDocs calls as it builds the site."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_LOOKED_UP_BY_NAME = {f"reference/{name}.md" for name in ("commands", "python", "study", "service-settings")}
_SEARCH_BOOST = 3


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the changelog, which lies outside docs/."""
    changelog = (Path(config.config_file_path).parent / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Make a search for a command, a function or a key find its reference first. Front matter would show on GitHub."""
    if page.file.src_uri in _LOOKED_UP_BY_NAME:
        page.meta["search"] = {"boost": _SEARCH_BOOST}
    return markdown
