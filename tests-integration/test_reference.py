import pytest

from reference import configuration, public_api


def test_nothing_public_is_removed_or_changed_and_additions_are_recorded():
    facts, recorded = public_api.facts(), public_api.recorded()
    assert public_api.broken(recorded, facts) == [], "programs that rely on these would break"
    assert sorted(facts - recorded) == [], "`nox -s reference` records these"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, c=3, *, d=2, e=4: None, False),
        (lambda a, b=5, *, d=2: None, True),
        (lambda a, c=3, b=1, *, d=2: None, True),
        (lambda a, b=1, *, d=2, e: None, True),
        (lambda x, b=1, *, d=2: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_the_record_tells_a_break_from_an_addition(changed, breaks):
    before = set(public_api.signature_facts("f", lambda a, b=1, *, d=2: None))
    assert bool(public_api.broken(before, set(public_api.signature_facts("f", changed)))) == breaks


def test_the_page_of_keys_is_current_and_explains_each():
    assert [key.name for _, rows in configuration.tables() for key in rows if not key.meaning] == []
    assert configuration.PAGE.read_text() == configuration.page(), "run `nox -s reference`"


def test_a_flag_may_become_optional_and_not_required():
    strict, loose = {"bridge go requires (model, prompt)"}, {"bridge go requires (model)"}
    assert public_api.broken(strict, loose) == []
    assert public_api.broken(loose, strict) == public_api.broken(loose, set()) == list(loose)
