"""Which edits make a module stale. The compiler only preprocesses, so a "library" shows what it has read."""

from pathlib import Path

import pytest

import opreg_native
from opreg import kit
from opreg.kit import build, includes, kernel
from opreg_cpp import compiler
from opreg_cuda import nvcc

STRING = "#define TEXT(x) #x\n#define STRING(x) TEXT(x)\n"
# The source, the file that it comes to include, and the compiler's arguments.
FORMS = {
    "quotes": ('#include "word.h"', "sources/word.h", []),
    "brackets": ("#include <word.h>", "second/word.h", []),
    "through another header": ("#include <deep/outer.h>", "second/deep/word.h", []),
    "a relative path": ('#include "../apart/word.h"', "apart/word.h", []),
    "an absolute path": ('#include "{root}/apart/word.h"', "apart/word.h", []),
    "another suffix": ('#include "word.inc"', "sources/word.inc", []),
    "no suffix": ("#include<word>", "first/word", []),
    "a space in the name": ('#include "my word.h"', "first/my word.h", []),
    "comments and a continued line": ('/* a */ # /* b\n */ inc\\\nlude /**/ "word.h"', "sources/word.h", []),
    "include_next": ("#include <next.h>", "second/next.h", []),
    "a macro": ('#define NAME "word.tpp"\n#include NAME', "sources/word.tpp", []),
    "a macro that leaves the folders": ('#define NAME "../apart/a word.h"\n#include NAME', "apart/a word.h", []),
    "a macro of the command": ("#include NAME", "apart/word.h", ['-DNAME="../apart/word.h"']),
    "a name in pieces": (f"{STRING}#define OF(x) STRING(wo##x.def)\n#include OF(rd)", "second/word.def", []),
    "a macro behind a macro": ('#define NAME "../apart/chooser.h"\n#include NAME', "apart/word.h", []),
    "-I": ("#include <word.h>", "apart/word.h", ["-I{root}/apart"]),
    "-isystem": ("#include <word.h>", "apart/word.h", ["-isystem", "{root}/apart"]),
    "a long option": ("#include <word.h>", "apart/word.h", ["--include-directory={root}/apart"]),
    "an option that is passed on": ("#include <word.h>", "apart/word.h", ["-Wp,-I,{root}/apart"]),
    "-include": ("", "second/deep/word.h", ["-include", "{root}/second/deep/outer.h"]),
    "-include by name": ("", "first/word.h", ["-includeword.h"]),
}
HEADERS = {
    "second/deep/outer.h": '#pragma once\n#include "../deep/outer.h"\n#include "word.h"',
    "first/next.h": "#include_next <next.h>",
    "apart/chooser.h": '#define CHOICE "word.h"\n#include CHOICE',
}


class Tree:
    def __init__(self, root):
        self.root = root
        for name, text in HEADERS.items():
            self.write(name, text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text.replace("{root}", str(self.root)) + "\n")

    def build(self, arguments=(), launcher=(), cache="sources/cache"):
        command = *launcher, "c++", "-E", "-P", *(each.format(root=self.root) for each in arguments)
        source, folders = self.root / "sources/kernel.cpp", [self.root / "first", self.root / "second"]
        return build.build(kit.Toolchain(command, ""), source, self.root / cache, includes=folders)

    def words(self, *arguments, **options):
        return self.build(*arguments, **options).read_text().split()


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "tree")


@pytest.mark.parametrize("form", FORMS)
def test_an_edit_of_an_included_file_shows_and_a_hit_runs_no_compiler(form, tree, monkeypatch):
    source, header, arguments = FORMS[form]
    tree.write("sources/kernel.cpp", source)
    for word in ("before", "after"):
        tree.write(header, word)
        assert tree.words(arguments) == [word]
    monkeypatch.delattr(build, "run")
    assert tree.words(arguments) == ["after"]


def test_a_header_that_is_not_included_does_not_count_nor_does_the_trees_place(tree, tmp_path):
    other = Tree(tmp_path / "other")
    for each in (tree, other):
        each.write("sources/kernel.cpp", '#include "word.h"')
        each.write("first/word.h", "word")
    for name in ("sources/unused.h", "sources/other.cpp", "first/unused.cuh", "second/deep/outer.h"):
        other.write(name, "edited")
    assert tree.build(cache="../cache").resolve() == other.build(cache="../cache").resolve()


def test_a_new_header_that_hides_another_shows(tree):
    tree.write("sources/kernel.cpp", '#include "word.h"')
    for folder in ("second", "first", "sources"):
        tree.write(f"{folder}/word.h", folder)
        assert tree.words() == [folder]


def test_a_header_whose_presence_is_asked_for_shows(tree):
    tree.write("sources/kernel.cpp", "#if __has_include(<word.h>)\npresent\n#else\nabsent\n#endif")
    assert tree.words() == ["absent"]
    tree.write("second/word.h", "")
    assert tree.words() == ["present"]


def test_a_further_source_in_the_command_counts(tree):
    tree.write("sources/kernel.cpp", "")
    join = "sh", "-c", 'for output; do :; done; cat "$0" > "$output"', str(tree.root / "apart/more.cpp")
    for word in ("before", "after"):
        tree.write("apart/more.cpp", word)
        assert tree.words(launcher=join) == [word]


def test_a_header_that_is_edited_during_the_build_and_then_restored_shows(tree):
    tree.write("sources/kernel.cpp", '#include "word.h"')
    edit_once = "sh", "-c", f"mkdir '{tree.root}/once' && echo edited > '{tree.root}/first/word.h'; exec \"$@\"", "sh"
    for expected in ("edited", "original"):
        tree.write("first/word.h", "original")
        assert tree.words(launcher=edit_once) == [expected]


@pytest.mark.parametrize("sources", [nvcc.SOURCES, compiler.SOURCES], ids=["cuda", "cpp"])
def test_only_attentions_modules_depend_on_attentions_headers(sources):
    entries = [path for path in sources.rglob("*") if path.suffix in (".cu", ".cpp")]
    assert entries
    for path in entries:
        files = includes.included_files(path, [kernel.HEADERS, sources, opreg_native.HEADERS], [])
        names = {Path(name).name for name, *_ in files}
        assert "binding.h" in names
        assert ("mask.h" in names) == ("attention" in path.relative_to(sources).parts), path
