"""The site's generated pages: those of the repository's root, the benchmarks' results and the API reference."""

import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import opreg
import opreg_reference
from opreg import flash_attn, flash_attn_interface, kit, testing, transformers
from opreg.runtime.backends.selection import Explanation
from opreg.runtime.operator import Operator
from opreg.runtime.registry import Registry

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))  # for the benchmarks, which are not installed

from benchmarks import publish  # noqa: E402

PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, page in PAGES.items():
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        text = re.sub(r"(?<=\]\()[A-Z]+\.md", lambda link: PAGES[link[0]], text)
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "api.md", content=_reference()))
    results, plots = publish.site()
    files.append(File.generated(config, "results.md", content=results.replace("](../../docs/", "](")))
    for path, picture in plots.items():
        files.append(File.generated(config, path, content=picture))


def on_page_markdown(markdown: str, **_: object) -> str:
    """On a git host these links lead to the results' folder, and in the site to the page that is made from it."""
    return re.sub(r"(?<=\]\()(\.\./)?benchmarks/results/README\.md", "results.md", markdown)


def _reference() -> str:
    """An operator's signature and docstring are those of its definition in plain torch."""
    public = _exports(opreg)
    operators = [name for name, value in public.items() if isinstance(value, Operator)]
    sections = {
        "Operators": {name: getattr(opreg_reference, name) for name in operators},
        "Choosing a backend": {"registry": Registry, "Any operator": Operator, "Explanation": Explanation},
        "Layers, batches and errors": {name: public[name] for name in public if name not in (*operators, "registry")},
        "opreg.transformers": _exports(transformers),
        "opreg.flash_attn": _exports(flash_attn),
        "opreg.flash_attn_interface": _exports(flash_attn_interface),
        "opreg.kit": _exports(kit),
        "opreg.testing": {"parity_test": testing.parity_test},
    }
    parts = ["# API reference"]
    for title, entries in sections.items():
        parts.append(f"## {title}")
        parts += [
            f"::: {value.__module__}.{value.__qualname__}\n    options: {{heading: {name}, toc_label: {name}}}"
            for name, value in entries.items()
            if inspect.isclass(value) or inspect.isroutine(value)
        ]
    return "\n\n".join(parts)


def _exports(module: ModuleType) -> dict[str, object]:
    return {name: getattr(module, name) for name in module.__all__}
