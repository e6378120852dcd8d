"""The scanner beside a JSON library. tests/service/input holds it to the whole general way."""

import json
import random

import msgspec
import numpy as np
import pytest

from streamnb.events.documents import parse_json
from streamnb.events.mapping import find
from streamnb.events.scanner import Scanner
from streamnb.transport.memory import as_records
from streamnb.transport.outgoing import Outgoing


def scanned(scanner, values):
    records = as_records(Outgoing.of(values))
    return scanner.scan(records.data, records.value_spans())


def read(spellings):
    scan = scanned(Scanner([("x",)]), [b'{"x": %s}' % each.encode() for each in spellings])
    return scan.fits, scan.numbers[:, scan.place(("x",))].tolist()


@pytest.mark.slow
def test_numbers_are_read_to_the_last_bit():
    random = np.random.default_rng(0)
    floats = random.choice([-1, 1], 50_000) * 10 ** random.uniform(-5, 15, 50_000)
    wholes = random.integers(10**18, size=50_000) // 10 ** random.integers(18, size=50_000)
    spelled = [*map(repr, floats.tolist()), *(f"{each:.6E}" for each in floats), *map(str, wholes)]
    spelled += [f"{n // 10**9}.{n % 10**9:09}" for n in wholes] + ["0", "-0.0", "0.000001", "1e+2"]
    spelled += map(repr, (10 ** random.uniform(-100, 100, 50_000)).tolist())
    numbers, expected = np.array(read(spelled)[1]), np.array([*map(float, spelled)])
    # A large number can lie exactly between two doubles, and is then left to its spelling.
    assert ((numbers == expected) | (np.isinf(numbers) & (expected > 2**53))).all()
    assert np.isinf(numbers).mean() < 0.02


def test_a_number_that_it_could_misread_is_left_to_its_spelling():
    hard = ["9" * 19, "0." + "1" * 20, str(2**53 + 1), "1e23", "1e-200", "-0", '"007"', "true"]
    fits, numbers = read(hard)
    assert fits.all()
    assert np.isinf(numbers).all()


def test_what_is_no_number_in_json_does_not_fit():
    not_json = ["", "-", "+1", "01", "1.", ".5", "1e", "1e+", "1.e1", "0x1", "1 2", "nul"]
    fits, numbers = read([*not_json, "1e999", "1e" + "9" * 30, "9" * 400])
    assert not fits.any()
    assert np.isnan(numbers).all()


def test_text_fits_exactly_if_it_is_unicode():
    edges = [0x00, 0x1F, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    texts = [
        bytes([lead, second, *rest])
        for lead in range(256)
        for second in edges
        for rest in ([], [0x80], [0x80, 0xBF], [0x41], [0x80, 0x41])
    ]
    units = ["", "\\u0041", "\\uD7ff", "\\ud800", "\\udbff", "\\udc00", "\\udfff", "\\ue000"]
    texts += [f"{a}{b}".encode() for a in [*units, "\\u00g1", "\\u12", "\\/"] for b in units]
    texts += [b"\\" + bytes([byte]) for byte in range(256)]
    values = [b'{"x": "1234567%s"}' % each for each in texts]

    def is_sound(value):
        try:
            return bool(msgspec.json.decode(value))
        except ValueError:
            return False

    assert scanned(Scanner([]), values).fits.tolist() == [*map(is_sound, values)]


def test_whatever_fits_after_damage_is_what_a_parser_finds():
    sample = (
        '{"a": {"b": [1, {"c": -2.5e3}, [], {}], "é": "\\u00e9\\n"}, "long_enough_name": null,\n'
        '"unused": [true, false, {"a": "😀"}], "0": "7"}'
    ).encode()
    paths = [("a",), ("a", "b", 1, "c"), ("a", "b", 0), ("a", "é"), ("long_enough_name",), (0,)]
    noise = [
        b"",
        b"NaN",
        b"\x01",
        b"\x02aN",
        b'"a":1,',
        b"null",
        *(bytes([byte]) for byte in b'01-.e"\\,: \0\xff{}[]'),
    ]
    draw, values = random.Random(0), [sample]
    for _ in range(20_000):
        at, value = draw.randrange(len(sample)), draw.choice([sample, sample, values[-1]])
        values.append(value[:at] + draw.choice(noise) + value[at + draw.randrange(3) :])
    scan = scanned(Scanner(paths), values)
    assert 2000 < scan.fits.sum() < 15_000
    for row, found in enumerate(zip(*map(scan.values, paths), strict=True)):
        if scan.fits[row]:
            assert list(found) == [find(parse_json(values[row]), path) for path in paths]


def test_a_name_is_known_however_it_is_escaped():
    values = [b'{"gr\\u00f6\\u00DFe": 1, "\\u00e9": 0}', '{"größe": 2}'.encode()]
    assert scanned(Scanner([("größe",)]), values).values(("größe",)) == [1, 2]


@pytest.mark.parametrize(
    "value", [b'{"x": 1, "x": 2}', b'{"a":' * 200 + b"1" + b"}" * 200, b"[]", b"", None]
)
def test_a_doubtful_value_costs_only_itself(value):
    scan = scanned(Scanner([("x",)]), [b'{"x": 1}', value, b'{"x": 3}', value])
    assert (scan.fits.tolist(), scan.values(("x",))) == ([True, False] * 2, [1, None, 3, None])


def test_endless_new_names_take_bounded_memory_and_are_forgotten():
    scanner = Scanner([], members_of=())
    flood = scanned(scanner, [json.dumps({f"n{n}": n}).encode() for n in range(10_000)])
    assert flood.numbers.size < 100_000
    assert scanned(scanner, [b'{"x": 1}']).values(("x",)) == [1]
