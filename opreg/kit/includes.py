"""Finding the files that a source includes, without a compiler.

Where it cannot know, it lists too much: it follows an include under any `#if`, and into every folder that has the name.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_GAP = r"(?:\s|/\*(?s:.*?)\*/)*+"
_DIRECTIVE = rf"(?:#|%:){_GAP}(?:include|include_next|import|embed)\b|__has_(?:include|include_next|embed){_GAP}\("
# Its group is the file's name with the opening quote or bracket, or is empty where a macro gives the name.
_INCLUDE = re.compile(rf'(?:{_DIRECTIVE}){_GAP}(?:("[^"\n]+|<[^>\n]+)|\w)')
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
_FOLDER_OPTION = re.compile(r"-I|-iquote|-isystem|-idirafter|--include-(?:path|directory)|--system-include")
_FILE_OPTION = re.compile(r"--?(?:pre-include|include|imacros)|")  # or none: a further source file


def included_files(source: Path, folders: Sequence[Path], command: Sequence[str]) -> list[tuple[str, int, str]]:
    """For `source` and each file that it may include: the name, the number of the folder that has it, and a hash.

    `command` has the compiler's arguments. Its folders of headers are searched too, and its files count as included.
    """
    folders = [*folders, *(Path(name) for name in _values(_FOLDER_OPTION, command) if name.startswith("/"))]
    # Each name comes with the folder of the file that includes it.
    wanted = deque((name, source.parent) for name in (source.name, *_values(_FILE_OPTION, command)))
    asked, found = set(), []
    texts: dict[Path, str] = {}
    hashes: dict[Path, str] = {}
    with_macros: list[Path] = []  # the folders of the files in which a macro names an include
    while wanted:
        name, home = request = wanted.popleft()
        for number, path in _candidates(name, [home, *folders]) if request not in asked else ():
            if path not in hashes:
                hashes[path], texts[path] = _read(path)
                includes = _INCLUDE.findall(texts[path])
                wanted += ((include[1:], path.parent) for include in includes if include)
                if "" in includes and path.parent not in with_macros:
                    with_macros.append(path.parent)
            found.append((name, number, hashes[path]))
        asked.add(request)
        if not wanted and with_macros:
            names = sorted(set(_spellable("\n".join([*command, *texts.values()]), [*with_macros, *folders])))
            wanted += ((name, home) for home in with_macros for name in names if (name, home) not in asked)
    return found


def _values(option: re.Pattern[str], command: Sequence[str]) -> Iterator[str]:
    """Those of an option: joined to it or in the next word, and also after "=" or ",", as in -Xcompiler=-I,PATH."""
    for words in (command, [part for word in command for part in re.split("[,=]", word)]):
        for word, following in pairwise([*words, ""]):
            if match := option.match(word):
                yield word[match.end() :] or following


def _candidates(name: str, folders: Sequence[Path]) -> Iterator[tuple[int, Path]]:
    for number, folder in enumerate(folders):
        with suppress(OSError):  # such as a word that is too long for a file's name
            if (path := folder / name).is_file():
                yield number, path.parent.resolve() / path.name  # a link's includes are sought beside the link


def _spellable(text: str, folders: Sequence[Path]) -> Iterator[str]:
    """What macros could name: any path in `text`, and any file of the folders whose suffix is a word in it."""
    paths = re.findall(r"[\w./+-]+", text) + re.findall(r'(?="([^"\n]+)")', text)
    yield from (path for path in paths if "/" in path)
    words = set(re.findall(r"\w+", text)) - {"so", "lock", "out"}  # the build cache may lie among the sources
    for folder in folders:
        yield from (str(path.relative_to(folder)) for path in folder.rglob("*") if path.name.split(".")[-1] in words)


def _read(path: Path) -> tuple[str, str]:
    """The file's hash, and its text."""
    try:
        contents = path.read_bytes()
    except OSError:  # if the compiler needs it, it will say so
        return "", ""
    is_program = contents.startswith(b"\x7fELF")  # the compiler itself, after a launcher
    text = "" if is_program else contents.decode(errors="surrogateescape")
    return hashlib.sha256(contents).hexdigest(), _CONTINUATION.sub("", text)
