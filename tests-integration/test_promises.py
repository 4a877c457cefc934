"""What version 0.1.0 promised. These need no git history; `nox -s upgrades` runs that version's own code."""

import hashlib
import json
import re

import pytest

from reference import public_api
from release.packages import ROOT

FIRST_RECORD = public_api.RECORD.with_name("public-api-0.1.0.txt")
FIRST_RECORD_ID = "57b820ab4c17a4a14e4fefe26828cdd9b56209d1"
"""What `git rev-parse 436d40c:tests-integration/public-api.txt` prints."""
STATED_IN = {"CHECKPOINT_FORMAT": "state.json"}
"""The file that holds the version, for each format that is past version 1."""


def test_the_first_record_of_the_api_is_unedited():
    content = FIRST_RECORD.read_bytes()
    assert hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == FIRST_RECORD_ID


def test_the_first_record_of_the_api_is_in_todays_and_still_holds():
    promised = set(FIRST_RECORD.read_text().splitlines())
    assert sorted(promised - public_api.recorded()) == []
    assert public_api.broken(promised, public_api.facts()) == []


def later_formats():
    """The name and the version of each `*FORMAT` constant that has been raised."""
    source = "".join(path.read_text() for path in sorted(ROOT.glob("packages/*/src/**/*.py")))
    constants = re.findall(r"(?m)^(\w*FORMAT) = (\d+)\b", source)
    return [(name, int(version)) for name, version in constants if int(version) > 1]


def test_every_format_past_version_1_is_known_here():
    assert {name for name, _ in later_formats()} == STATED_IN.keys()


@pytest.mark.parametrize(("name", "latest"), later_formats())
def test_every_version_of_a_format_has_a_pinned_sample(name, latest):
    samples = ROOT.glob(f"packages/*/tests/format-*/**/{STATED_IN[name]}")
    pinned = {json.loads(sample.read_text())["format"] for sample in samples}
    assert pinned == set(range(1, latest + 1))
