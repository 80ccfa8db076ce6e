"""Generates the pages under docs/reference from the code: `python -m docs.generator`."""

from pathlib import Path

from docs.generator import columns, commands, files, keys, metrics, providers, python, summary

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
_PAGE_MODULES = (keys, commands, python, summary, metrics, columns, providers, files)


def format_pages() -> dict[Path, str]:
    """Each page's text, by path. A module's docstring is the page's title and introduction."""
    pages = {}
    for module in _PAGE_MODULES:
        name = module.__name__.rpartition(".")[2]
        title, introduction = str(module.__doc__).strip().split("\n\n", 1)
        notice = "Generated from the code by `python -m docs.generator`. Do not edit it."
        blocks = [f"# {title.removesuffix('.')}", notice, introduction, *module.iter_blocks()]
        pages[REFERENCE_DIRECTORY / f"{name}.md"] = "\n\n".join(filter(None, blocks)) + "\n"
    return pages
