import pytest

from streamnb import InputError
from streamnb.events.mapping import FieldMap


@pytest.fixture
def column(events):
    def read(*cells, **options):
        text = "x;label\n" + "".join(f"{cell};a\n" for cell in cells)
        return [features.get("x") for features, _ in events(text, delimiter=";", **options)]

    return read


@pytest.mark.parametrize("stray", ["pending", "#DIV/0!", "inf"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_word_among_numbers_is_pointed_out_and_left_to_the_model(column, caplog, stray, place):
    cells = ["1", "2,5", "3"]
    cells.insert(place, stray)
    assert column(*cells) == [cell.replace(",", ".") for cell in cells]
    assert f"line {place + 2}: column 'x' has {stray!r} among its numbers" in caplog.text
    assert column(*cells, families={"x": "categorical"}) == cells


@pytest.mark.usefixtures("small_chunks")
def test_numbers_that_begin_only_after_a_chunk_of_words_are_respelled(column):
    assert column(*["pending"] * 9, "0,5", "1,5", "2,5")[-3:] == ["0.5", "1.5", "2.5"]


def test_a_whole_number_too_long_for_a_float_keeps_its_digits(column):
    assert column(2**53 + 3, 2**60 + 1) == [str(2**53 + 3), str(2**60 + 1)]


@pytest.mark.parametrize("spelling", ["{} kg", "${}", "{}%", "({})", "{}-", "{}.5 km/h", "{},000"])
def test_numbers_in_costume_do_not_become_categories(column, spelling):
    with pytest.raises(InputError, match="line 2: column 'x' holds numbers"):
        column(*map(spelling.format, (1, 2, 3)))


@pytest.mark.parametrize(
    "cells",
    [
        ("1st", "2nd"),
        ("10-19", "20-29"),
        ("2024-01-31",),
        ("10.0.0.1",),
        ("4G", "5G"),
        ("a", "7"),
        ("114 55",),
    ],
)
def test_text_with_digits_is_still_text(column, cells):
    assert column(*cells) == list(cells)


def test_a_mark_that_may_set_off_thousands_is_not_guessed(column):
    with pytest.raises(InputError, match=r"line 2: .*'1,234'.* --decimal \. or --decimal ,"):
        column("1,234", "12")
    assert column("1,234", "1,234,567.5", decimal=".") == [1234, 1234567.5]
    assert column("1,234", "1.234,5", "1\u00a0234,5", decimal=",") == [1.234, 1234.5, 1234.5]


@pytest.mark.parametrize("space", " \u00a0\u2009\u202f'\u2019")
def test_digits_grouped_by_spaces_are_numbers(events, column, space):
    text = "x;y;label\n5_700;0,5;a\n-1_205_700;1;b\n".replace("_", space)
    assert [features["x"] for features, _ in events(text)] == [5700, -1_205_700]
    assert column(f"5{space}700,125", "1,250") == [5700.125, 1.25]
    with pytest.raises(InputError, match="line 2: column 'x' holds numbers"):
        column(f"5{space}700 kg")


def test_any_column_may_show_the_decimal_mark_for_all(events):
    assert events("x;y;label\n1,234;0,5;1,0\n") == [({"x": 1.234, "y": 0.5}, "1")]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("cells", [("1,5", "2", "3", "1.234"), ("1.5", "2", "3", "1,5")])
def test_a_file_has_one_decimal_mark(column, cells):
    with pytest.raises(InputError, match=r"line 5: .* --decimal"):
        column(*cells)


def test_a_misplaced_thousands_mark_is_refused(column):
    with pytest.raises(InputError, match=r"'1\.5' is not one with --decimal ,"):
        column("1.5", decimal=",")


@pytest.mark.usefixtures("small_chunks")
def test_a_column_that_starts_empty_takes_its_type_later(column):
    assert column("", "NA", "", "red") == [None, "NA", None, "red"]
    assert column(1, 2, 3, "4,5") == [1, 2, 3, 4.5]


def test_a_declared_category_keeps_its_spelling(column):
    assert column("007", "NA", families={"x": "categorical"}) == ["007", "NA"]


def test_a_column_takes_the_name_that_the_model_knows_it_by(events):
    found = events("AMOUNT,a,A,label\n1,2,3,k\n", families={"amount": "kde", "A": "kde"})
    assert found == [({"amount": 1.0, "a": 2.0, "A": 3.0}, "k")]


@pytest.mark.parametrize("text", ["x,Note,label\n1,hi,a\n", '{"x": 1, "Note": "hi", "label": "a"}'])
@pytest.mark.parametrize("names", [{"ignore": ("note", "typo")}, {"families": {"typo": "kde"}}])
def test_a_name_that_matches_no_column_stops(events, text, names):
    with pytest.raises(InputError, match="there is no column for 'typo'; check the spelling"):
        events(text, **names)


def test_a_file_to_score_may_lack_a_feature(chunks, caplog):
    assert chunks("x\n1\n", labelled=False, families={"x": "kde", "y": "kde"})
    assert "there is no column for 'y'" in caplog.text


def test_a_spreadsheets_booleans_are_jsons(events):
    assert events("card,label\nTRUE,False\n") == [({"card": "true"}, "false")]
    assert events("card,label\nx,False\n", FieldMap(aliases={"False": "ok"}))[0][1] == "ok"


@pytest.mark.parametrize(
    "pair",
    [("Yes", "yes"), (">50K", ">50K."), ("not ok", "not  OK"), ("ok", "ok\0"), ("ok", "o\u200bk")],
)
def test_labels_that_look_alike_stop_unless_an_alias_merges_them(events, pair):
    text = "x,label\n1,{}\n2,{}\n".format(*pair)
    with pytest.raises(InputError, match=r"line 3: .* two classes; .*aliases.* --classes"):
        events(text)
    assert {label for _, label in events(text, FieldMap(aliases={pair[1]: pair[0]}))} == {pair[0]}
    assert tuple(label for _, label in events(text, classes=pair)) == pair


@pytest.mark.parametrize("label", ["NA", "null", "?"])
def test_a_label_that_looks_missing_stops_unless_it_is_declared(events, label):
    with pytest.raises(InputError, match=r"line 2: the label is missing, got .*; .* --classes"):
        events(f"x,label\n1,{label}\n")
    assert events(f"x,label\n1,{label}\n", classes=[label])[0][1] == label


@pytest.mark.parametrize("doubtful", ["1.200", "-12.500", "999.000"])
def test_a_point_among_semicolons_that_may_set_off_thousands_stops(column, doubtful):
    with pytest.raises(InputError, match=rf"the point in {doubtful} .* --decimal"):
        column(doubtful, "950")
    assert column(doubtful, "950", decimal=",")[0] == round(1000 * float(doubtful))
    assert column(doubtful, "950", decimal=".")[0] == column(doubtful, "0.125")[0]
