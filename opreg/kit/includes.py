"""Finding the files that a source includes, without a compiler.

Where it cannot know, it lists too much: it follows an include under any `#if`, and into every folder that has the name.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_GAP = r"(?:\s|/\*(?s:.*?)\*/)*+"
_DIRECTIVE = rf"(?:#|%:){_GAP}(?:include|include_next|import|embed)\b|__has_(?:include|include_next|embed){_GAP}\("
# Its group is the file's name with the opening quote or bracket, or is empty where a macro gives the name.
_INCLUDE = re.compile(rf'(?:{_DIRECTIVE}){_GAP}(?:("[^"\n]+|<[^>\n]+)|\w)')
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
_OPTION = re.compile(r"^(?:-I|-iquote|-isystem|-idirafter|-include|-imacros|--?[\w-]+=)=?")


def included_files(source: Path, folders: Sequence[Path], command: Sequence[str]) -> list[tuple[str, int, str]]:
    """For `source` and each file that it may include: the name, the number of the folder that has it, and a hash.

    `command` has the compiler's arguments. The folders in it are searched too, and the files count as included.
    """
    named = [name for word in command for name in _OPTION.sub("", word).split(",") if name]
    folders = [*folders, *(path for path in map(Path, named) if path.is_absolute() and _is_folder(path))]
    wanted = deque((name, source.parent) for name in (source.name, *named))  # each with its includer's folder
    asked, found = set(), []
    texts: dict[Path, str] = {}
    with_macros: list[Path] = []  # the folders of the files in which a macro names an include
    while wanted:
        name, home = request = wanted.popleft()
        for number, folder in enumerate([home, *folders] if request not in asked else []):
            if (contents := _read(folder / name)) is None:
                continue
            found.append((name, number, hashlib.sha256(contents).hexdigest()))
            if (path := (folder / name).parent.resolve() / Path(name).name) not in texts:
                texts[path] = _text(contents)
                includes = _INCLUDE.findall(texts[path])
                wanted += ((include[1:], path.parent) for include in includes if include)
                with_macros += [path.parent] * ("" in includes and path.parent not in with_macros)
        asked.add(request)
        if not wanted and with_macros:
            names = sorted(set(_spellable("\n".join([*command, *texts.values()]), [*with_macros, *folders])))
            wanted += ((name, home) for home in with_macros for name in names if (name, home) not in asked)
    return found


def _spellable(text: str, folders: Sequence[Path]) -> Iterator[str]:
    """What macros could name: any path in `text`, and any file of the folders whose suffix is a word in it."""
    paths = re.findall(r"[\w./+-]+", text) + re.findall(r'(?="([^"\n]+)")', text)
    yield from (path for path in paths if "/" in path)
    words = set(re.findall(r"\w+", text)) - {"so", "lock", "out"}  # the build cache may lie among the sources
    for folder in folders:
        yield from (str(path.relative_to(folder)) for path in folder.rglob("*") if path.name.split(".")[-1] in words)


def _text(contents: bytes) -> str:
    is_program = contents.startswith(b"\x7fELF")  # the compiler itself, after a launcher
    return "" if is_program else _CONTINUATION.sub("", contents.decode(errors="surrogateescape"))


def _read(path: Path) -> bytes | None:
    with suppress(OSError):  # such as a word that is too long for a file's name
        return path.read_bytes() if path.is_file() else None
    return None


def _is_folder(path: Path) -> bool:
    with suppress(OSError):
        return path.is_dir()
    return False
