import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb import InputError
from streamnb.events.mapping import FieldMap
from streamnb.files.options import Request
from streamnb.files.parquet import database
from streamnb.files.reader import read_events

CLEAN = 'amount,city,label\n1.5,Zürich,a\n-20,"Paris, TX",b\n,Oslo,a\n'
EVENTS = [
    ({"amount": 1.5, "city": "Zürich"}, "a"),
    ({"amount": -20.0, "city": "Paris, TX"}, "b"),
    ({"city": "Oslo"}, "a"),
]
SEMICOLONS = "amount;city;label\n1.5;Zürich;a\n-20;Paris, TX;b\n;Oslo;a\n"

AS_SAVED = {
    "clean": CLEAN,
    "gzipped": gzip.compress(CLEAN.encode()),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "quoted header": SEMICOLONS.replace("amount;city;label", '"amount";"city";"label"'),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "decimal commas": SEMICOLONS.replace("1.5", "1,5"),
    "padded names": CLEAN.replace("amount,city,label", " amount , city,LABEL  "),
    "padded cells": CLEAN.replace("1.5", " 1.5 ").replace(",b", ", b  "),
    "padded quotes": CLEAN.replace('"Paris, TX"', '  "Paris, TX" '),
    "two files joined": CLEAN.replace(",Oslo", "\ufeffamount,city,label\n,Oslo"),
    "empty rows": "\n" + CLEAN.replace("a\n", "a\n\n  \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "title": "Payments,,\n\n" + CLEAN,
    "export details": "Exported,2024-01-31\nColumn,label\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "repeated header": CLEAN.replace(",Oslo", "amount,city,label\n,Oslo"),
    "row index": ',amount,city,label\n0,1.5,Zürich,a\n1,-20,"Paris, TX",b\n2,,Oslo,a\n',
    "row names": 'amount,city,label\n1,1.5,Zürich,a\n2,-20,"Paris, TX",b\n3,,Oslo,a\n',
    "row names and tabs": "amount\tcity\tlabel\nr1\t1.5\tZürich\ta\nr2\t-20\tParis, TX\tb\n"
    "r3\tNA\tOslo\ta\n",
    "R's write.table": '"amount" "city" "label"\n"1" 1.5 "Zürich" "a"\n"2" -20 "Paris, TX" "b"\n'
    '"3" NA "Oslo" "a"\n',
    "split accents": CLEAN.replace("ü", "u\u0308"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    **{
        f"{word} for missing": CLEAN.replace(",Oslo", f"{word},Oslo")
        for word in ("NA", "?", "n/a", "NaN", "NULL", "#N/A", r"\N")
    },
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_a_file_reads_the_same_however_it_was_saved(events, content):
    assert events(content) == EVENTS


@pytest.mark.parametrize(
    ("content", "cause", "flags"),
    [
        (CLEAN.encode("latin-1"), r"line 2: .* not UTF-8.* --encoding", {"encoding": "latin-1"}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (SEMICOLONS.replace(";", "~"), "--delimiter", {"delimiter": "~"}),
        (CLEAN.replace("1.5", '"1,5"'), r"line 2: .*'1,5'.* --decimal ,", {"decimal": ","}),
        (CLEAN.replace("label", "kind"), r"'city', 'kind'; .* --label", {"label": "Kind"}),
        ("note\n" * 40 + CLEAN, "--skip", {"skip": 40}),
    ],
)
def test_the_flag_that_a_refusal_names_settles_it(events, content, cause, flags):
    with pytest.raises(InputError, match=cause):
        events(content)
    assert events(content, **flags) == EVENTS


def test_latin_1_has_the_signs_that_windows_adds(events):
    assert events("unit,label\n€,a\n".encode("cp1252"), encoding="latin-1") == [
        ({"unit": "€"}, "a")
    ]


@pytest.mark.parametrize("label", ["x2", "3"])
def test_a_file_without_a_header_needs_to_say_so(events, label):
    with pytest.raises(InputError, match=r"line 1: .* --no-header"):
        events("3,4,1\n5,?,0\n", label=label)
    assert events("3,4,1\n5,?,0\n", label=label, header=False) == [
        ({"x0": 3.0, "x1": 4.0}, "1"),
        ({"x0": 5.0}, "0"),
    ]


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,kind"])
def test_columns_may_be_named_by_numbers(events, header):
    *names, label = header.split(",")
    assert events(f"{header}\n5,6,a\n", label=label) == [({names[0]: 5.0, names[1]: 6.0}, "a")]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,a", "has 3 columns but this row has 2"),
        ("1,Oslo,a,b", "has 3 columns but this row has 4"),
        ("1,Oslo,", "the label is missing"),
        ("1 kg,Oslo,a", "'1 kg' is not one"),
        ("1e999,Oslo,a", "must be finite"),
        ('1,"Big" Al,a', "quote opens here"),
        ('1,Oslo,"a', "quote opens here"),
        ('1,"Oslo,a\n2,"Rome",b', "quote opens here"),
    ],
)
def test_a_bad_row_stops_the_reading_at_its_own_line(events, row, cause):
    above = 'Title\n\namount,city,label\n1,"two\n\nlines",a\n\n,,\n2,x,b\n3,x,b\n4,x,b\n'
    with pytest.raises(InputError, match=f"events, line 12: .*{cause}"):
        events(f"{above}{row}\n5,x,a\n6,x,b\n")


def test_a_long_row_beyond_what_the_sniffer_saw_is_not_cut(events):
    with pytest.raises(InputError, match="line 30002: "):
        events("x,label\n" + "1,a\n" * 30_000 + "1,a,,,,,,,,,lost\n")


def test_lines_that_are_not_read_are_reported(events, caplog):
    events("Payments\n" + CLEAN + CLEAN)
    assert "line 1: not read, as it is above the header" in caplog.text
    assert "line 6: not read, as it repeats the header" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no events"),
        ("x,label\n", "no events"),
        ("label\na\n", "no column is left"),
        ("x,x,label\n1,2,a\n", "two columns are called 'x'"),
        ("x,,label\n1,2,a\n", "line 2: column 2 has a value but no name"),
        (b"PK\x03\x04" + bytes(40), "workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "(?i)gzip"),
        (b"PAR1" + bytes(40), "Parquet file cannot be read"),
    ],
)
def test_a_file_that_is_no_table_of_events_is_refused(events, content, cause):
    with pytest.raises(InputError, match=cause):
        events(content)


def test_an_arff_file_is_called_so_and_the_advice_works(events):
    text = "% Notes\n" * 40 + "\n@RELATION r\n@attribute x real\n@attribute label {a}\n@data\n1,a\n"
    with pytest.raises(InputError, match="this is an ARFF file"):
        events(text)
    assert events(text, skip=45, header=False, label="2") == [({"x0": 1.0}, "a")]


def test_a_path_is_not_a_pattern_or_a_partition(tmp_path):
    folder = tmp_path / "year=2024"
    folder.mkdir()
    (folder / "it's [1]*.csv").write_text("x,label\n1,a\n")
    (folder / "it's 1.csv").write_text("x,label\n2,b\n")
    [chunk] = read_events(folder / "it's [1]*.csv", Request())
    assert chunk.rows() == [{"x": 1.0}]


def test_duckdb_fetches_no_extensions():
    query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    with database() as db:
        assert db.execute(query).fetchall() == [("false",), ("false",)]


def test_a_large_file_comes_in_bounded_chunks_with_progress(tmp_path):
    path, told = tmp_path / "large.csv", []
    path.write_text("x,label\n" + "".join(f"{row},a\n" for row in range(20_000)))
    found = read_events(path, Request(), progress=lambda *each: told.append(each))
    assert [len(chunk) for chunk in found] == [8192, 8192, 3616]
    assert [events for events, _ in told] == [8192, 16_384, 20_000]
    assert 0.3 < told[0][1] < told[1][1] < told[2][1] == 1


def test_a_bad_row_beyond_the_limit_is_not_reached(events):
    assert events(CLEAN + "broken\n", limit=3) == EVENTS


@pytest.mark.parametrize("text", ["x,label\n5,label\n", "0,1\n0,1\n"])
def test_an_event_that_resembles_the_header_is_an_event(events, text):
    assert len(events(text, label=text.split()[0].split(",")[1])) == 1


@pytest.mark.parametrize("last", ["Total,3,a", "Grand Total:,3,a", ",SUM,a"])
def test_a_last_row_of_totals_stops_unless_its_name_came_before(events, last):
    with pytest.raises(InputError, match="line 4: this looks like a row of totals; remove it"):
        events(f"shop,kind,label\nEsso,b,a\nBP,c,b\n{last}\n")
    with pytest.raises(InputError, match="line 4: this looks like a row of totals"):
        events(f"shop,kind,label\nBP,c,b\nSubtotal,3,a\n{last}\n")
    assert len(events(f"shop,kind,label\n{last}\nBP,c,b\n{last}\n")) == 3


@pytest.mark.parametrize(
    "notes", [['"Big" Al', "x"], ['"open', "x"], ['"open', "x", 'closed"'], ['"', '"']], ids=str
)
def test_tabs_with_no_quoting_stop_and_the_flag_reads_them(events, notes):
    text = "x\tnote\tlabel\n" + "".join(f"1\t{note}\ta\n" for note in notes)
    with pytest.raises(InputError, match=r"line 2: .* --no-quotes"):
        events(text)
    assert [features["note"] for features, _ in events(text, quotes=False)] == notes


@pytest.mark.parametrize(("width", "mark"), [(4097, ";"), (40_000, ","), (100_000, "\t")])
def test_a_table_that_is_too_wide_is_refused_unless_few_columns_are_mapped(events, width, mark):
    rows = [*(f"c{n}" for n in range(width)), "label"], ["1"] * width + ["a"]
    text = "\n".join(map(mark.join, rows))
    with pytest.raises(InputError, match=f"at most 4096 features, and the table has {width}"):
        events(text)
    assert events(text, FieldMap(features={"x": "c7"})) == [({"x": 1}, "a")]


@given(
    notes=st.lists(st.text('ab ,;|\t"\n\\#', max_size=6).map("<{}>".format), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    blank_lines=st.integers(0, 2),
)
def test_what_a_csv_writer_saves_is_read_back_with_its_lines(
    tmp_path_factory, notes, delimiter, ending, blank_lines
):
    text, lines = io.StringIO(), []
    for row in [("note", "label"), *((note, "a") for note in notes)]:
        lines.append(text.getvalue().count("\n") + 1)
        csv.writer(text, delimiter=delimiter, lineterminator=ending).writerow(row)
        text.write(ending * blank_lines)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    [chunk] = read_events(path, Request())
    assert (chunk.features.columns["note"], list(chunk.lines)) == (notes, lines[1:])


@pytest.mark.parametrize("title", ["", "fraud,,\n", ",,fraud\n"])
def test_an_event_labelled_with_the_label_columns_name_is_not_the_header(events, title):
    found = events(f"{title},amount,fraud\n0,12,ok\n1,900,fraud\n", label="fraud")
    assert found == [({"amount": 12}, "ok"), ({"amount": 900}, "fraud")]


def test_a_class_that_is_given_as_the_label_column_makes_no_event_the_header(events):
    with pytest.raises(InputError, match="no column 'fraud'"):
        events("card,amount,label\nc1,12,ok\nc2,900,fraud\nc3,7,ok\n", label="fraud")


def test_a_header_of_numbers_is_found_under_a_title_that_fills_its_row(events):
    found = events("Sample,Band,Band\nkind,400,410\nok,1,2\n", label="kind")
    assert found == [({"400": 1, "410": 2}, "ok")]
