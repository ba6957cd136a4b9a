"""Builds the site from pages that are written to be read in the repository.

README.md becomes the home page. A link to a file or folder outside docs/ leads to a page that
shows it, so the site needs no other host.
"""

import os
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`|\]\((?!\w+:)(?P<target>[^)#\s]+)", re.DOTALL | re.MULTILINE
)
LANGUAGES = {".py": "python", ".sh": "bash", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml"}


def address(path):
    """Where in the site a file or folder of the repository is."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS) and path.is_file() and path.suffix != ".py":
        return path.relative_to(DOCS).as_posix()
    # MkDocs leaves out names that begin with a dot.
    name = "source/" + "/".join(part.lstrip(".") for part in path.relative_to(ROOT).parts)
    return name if path.suffix in (".md", ".png", ".svg") else f"{name}.md"


def markdown_of(path):
    """A page as it is, a folder as a list of its files, and any other file as a block of code."""
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(file.name for file in path.iterdir() if file.suffix in (".md", *LANGUAGES))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    code = f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text(encoding='utf-8')}\n````\n"
    return "---\nsearch: {exclude: true}\n---\n" + title + code


def on_files(files, config):
    """Point each page's links into the site, and add what they lead to."""
    waiting = [ROOT / "README.md", *DOCS.rglob("*.md")]
    seen = set(waiting)

    def relinked(path):
        def relink(match):
            if match["target"] is None:
                return match[0]
            target = Path(os.path.normpath(path.parent / match["target"]))  # keeps symlinks
            if not (target.exists() and target.is_relative_to(ROOT)):
                return match[0]  # MkDocs reports it
            if target not in seen and files.get_file_from_path(address(target)) is None:
                seen.add(target)
                waiting.append(target)
            here = posixpath.dirname(address(path)) or "."
            return "](" + posixpath.relpath(address(target), here)

        text = markdown_of(path)
        return CODE_OR_LINK.sub(relink, text) if path.suffix == ".md" or path.is_dir() else text

    while waiting:
        path = waiting.pop()
        name = address(path)
        if (on_disk := files.get_file_from_path(name)) is not None:
            files.remove(on_disk)
        content = relinked(path) if name.endswith(".md") else path.read_bytes()
        level = InclusionLevel.NOT_IN_NAV if name.startswith("source/") else InclusionLevel.INCLUDED
        files.append(File.generated(config, name, content=content, inclusion=level))
    return files


class Docstrings(griffe.Extension):
    """Griffe shows a doctest as code only under ``Examples:``, and rbpipe writes ``Example:``."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
