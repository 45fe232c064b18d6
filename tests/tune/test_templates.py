import pytest

from gpt2rt.tune.templates import Field, Slot, count_slots, fields, parse, without_slots


def test_spaces_belong_to_the_word_after_them():
    assert parse("[P*2] {a} is [P] {b}? ") == [
        *(Slot(0), Slot(1), Field("a", True), " is"),
        *(Slot(2), Field("b", True), "?"),
    ]


def test_escapes_are_text():
    assert parse(r"{{a}} [[P] [x]\n\\{b} [MASK] ") == ["{a} [P] [x]\n\\", Field("b", False)]
    assert (fields("{b}{{a}}{b}"), count_slots("[[P][P][P*3]")) == (["b"], 4)


def test_the_blank_must_come_last():
    with pytest.raises(ValueError, match="can only end"):
        parse("{a} [MASK] {b}")


@pytest.mark.parametrize(
    "template", ["[P*0]", "[P*10000]", "[P*three]", "[P*4096][P]", "[P*" + "9" * 5000 + "]"], ids=range(5)
)
def test_a_wrong_count_of_slots_is_not_taken_for_words(template):
    assert count_slots("[P * 3][P*4093]") == 4096
    with pytest.raises(ValueError, match="must count 1 slot or more, and a template may have 4,096"):
        parse(template)


@pytest.mark.parametrize(
    ("template", "manual"),
    [("[P*3] {a}[P*3]", "{a}"), ("{a}[P][P]{b}[P]?", "{a} {b}?"), ("{a} [P] is [[P]", "{a} is [[P]")],
)
def test_without_slots(template, manual):
    assert without_slots(template) == manual
