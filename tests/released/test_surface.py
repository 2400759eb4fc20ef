"""Whatever a release made public still takes the calls that it took, but for what `REMOVED` lists."""

import json

import pytest

from released.surface import surface
from support import DATA, ROOT

RELEASES = {path.parent.name: path for path in sorted(DATA.glob("release-*/surface.json"))}
# A name of `surface.json` that was removed on purpose, or that name and one of its parameters, flags or keys.
REMOVED: list[tuple[str] | tuple[str, str]] = [("opreg.registry.implement", "rechecks")]


@pytest.fixture(scope="module")
def today():
    pytest.importorskip("transformers")
    return surface()


def promised(release):
    return {
        name: [entry for entry in entries if (name, entry[0]) not in REMOVED]
        for name, entries in json.loads(RELEASES[release].read_text()).items()
        if (name,) not in REMOVED
    }


@pytest.mark.parametrize("release", RELEASES)
def test_no_name_is_gone(release, today):
    assert not promised(release).keys() - today.keys()


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_is_still_valid_and_means_the_same(release, today):
    def by_position(entries):
        return [name for name, kind, _ in entries if kind.startswith("POSITIONAL")]

    for name, old in promised(release).items():
        new = today[name]
        assert by_position(new)[: len(by_position(old))] == by_position(old), name
        may_be_given = [entry[:2] for entry in new]
        assert all(entry[:2] in may_be_given if entry[2] == "required" else entry in new for entry in old), name
        assert not [entry for entry in new if entry not in old and entry[2] == "required"], name


def test_what_is_listed_as_removed_is_gone_and_the_changelog_names_it(today):
    present = {(name,) for name in today} | {(name, entry[0]) for name in today for entry in today[name]}
    assert not present.intersection(REMOVED)
    in_code_font = " ".join((ROOT / "CHANGELOG.md").read_text().split("`")[1::2])
    assert not [removed for removed in REMOVED if removed[-1].rpartition(".")[2] not in in_code_font]
