"""Delimited text gives the clean file's triples, or an error that names the line or the option."""

import csv
import gzip

import pandas
import pytest
from table_files import COLUMNS, FACTS, format_rows, read_facts, write_file

from neuralkg_sf import UserError
from neuralkg_sf.data.io import delimited
from neuralkg_sf.data.io.limits import MAX_LINE_LENGTH
from neuralkg_sf.data.io.triples import read_triples

HEADER = "head,relation,tail\n"
VARIANTS = {
    "clean": format_rows(),
    "tabs": format_rows(delimiter="\t"),
    "semicolons": format_rows(delimiter=";"),
    "pipes": format_rows(delimiter="|"),
    "crlf": format_rows(end="\r\n"),
    "cr": format_rows(end="\r"),
    "no final newline": format_rows().rstrip(),
    "bom": format_rows().encode("utf-8-sig"),
    "utf-16": format_rows(delimiter="\t", end="\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + format_rows()).encode("utf-16-be"),
    "blank rows": "\n" + format_rows(end="\n,,\n \n"),
    "padding": format_rows(delimiter="  , ", end=" \n"),
    "padded quotes": format_rows([[f' "{cell}" ' for cell in row] for row in FACTS]),
    "quoted tabs": format_rows([[f'"{cell}"' for cell in row] for row in FACTS], "\t"),
    "empty last columns": format_rows(end=",,\n"),
    "empty first column": format_rows([("", *row) for row in FACTS]),
    "title": "My facts\n\n" + format_rows(),
    "title and header": "Facts, as of May,,\n,,\nHEAD,Relation,tail\n" + format_rows(),
    "comments": '# by "A, B\n' * 300 + "# one, two, three\n" + HEADER + format_rows(),
    "commented header": "# " + HEADER + format_rows(),
    "excel separator line": "sep=;\nhead;relation;tail\n" + format_rows(delimiter=";"),
    "pandas index": pandas.DataFrame(FACTS, columns=COLUMNS).to_csv(),
    "pandas default header": pandas.DataFrame(FACTS).to_csv(),
    "concatenated": "".join(
        f"\ufeff{HEADER}{format_rows(part)}" for part in (FACTS[:2], FACTS[2:])
    ),
    "decomposed accents": format_rows().replace("é", "e\u0301", 1),
    "no-break space": format_rows().replace(" ", "\xa0", 1).replace("NA", "NA\xa0"),
}


@pytest.fixture(params=["csv", "arrow"])
def read(request, tmp_path, monkeypatch):
    """Read a file's content with the parser for small files, and with that for large ones."""
    if request.param == "arrow":
        monkeypatch.setattr(delimited, "_MIN_ARROW_LENGTH", 0)
    return lambda content, name="facts.csv", **options: read_facts(
        write_file(tmp_path / name, content), **options
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_graph_accepts_variant(read, variant):
    assert read(VARIANTS[variant]) == FACTS


def test_read_graph_decompresses_gzip(read):
    assert read(gzip.compress(format_rows().encode()), "facts.csv.gz") == FACTS


def test_read_graph_splits_at_spaces_without_other_delimiters(read):
    assert read("a  r b\nb r c\n", "train.txt") == [("a", "r", "b"), ("b", "r", "c")]


def test_read_graph_keeps_hashtags_in_first_rows(read):
    facts = [("#ai", "near", "#ml"), ("#1", "near", "#ai"), ("x", "near", "#1")]
    assert read(format_rows(facts)) == facts


@pytest.mark.parametrize(
    ("codec", "option"),
    [
        ("cp1252", "cp1252"),
        ("iso8859-2", "latin2"),
        ("utf-8", "UTF-8"),
        ("utf-8-sig", "UTF-8"),
        ("utf-8-sig", "cp1252"),
        ("utf-16-be", "utf-16"),
        ("utf-16-le", "utf-16-le"),
    ],
)
def test_encoding_option_selects_codec(read, codec, option):
    assert read(format_rows().encode(codec), encoding=option) == FACTS


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_quoted_cell_keeps_line_breaks_and_spaces(read, delimiter):
    facts = [*FACTS, ("a", "says", 'first " line \n  second line')]
    assert read(pandas.DataFrame(facts).to_csv(sep=delimiter, index=False, header=False)) == facts


def test_tsv_keeps_stray_quotes(read):
    long_rows = [(f"{index}" + "x" * 2000, "k", "n") for index in range(100)]
    facts = [('"Big Al', "k", "n"), *long_rows, ('Tom 6"', "k", "n")]
    assert read(format_rows(facts, "\t"), "facts.tsv") == facts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_rows() + "a,b\n", "facts.csv, line 6"),
        (format_rows() + "\na,,c\n", "line 7"),
        ("# comment\n\n" + format_rows() + "\na,,c\n", "line 9"),
        (format_rows() + "Smith, John,knows,Ann\n", "line 6"),
        (format_rows() + 'a,b,"c\n' + format_rows(), "line 6: a quote"),
        (format_rows() + '"Big Al,k,a\nb,k,c\nTom 6",k,d\n', "line 6: a quote"),
        (format_rows() + '"Weird" Al,k,a\n', "line 6: a quote"),
        (format_rows() + 'a,b,"c\n' + "d,e,f\n" * csv.field_size_limit(), "line 6: a quote"),
        (format_rows() + "a,b," + "c" * MAX_LINE_LENGTH, "line 6: longer than"),
        (format_rows().encode() + "Müller,k,a\n".encode("cp1252"), "line 6: .*set encoding"),
        (format_rows(end="\r").encode("utf-8-sig") + b"\xff", "line 6: .*set encoding"),
        (format_rows().encode("cp1252"), "line 1: .*set encoding"),
        (format_rows() + "a,b,\0", "line 6: .*NUL"),
        ("a,1;r,2;b\n", "Set delimiter"),
        ("", "no triples"),
        (HEADER, "no triples"),
    ],
    ids=range(16),
)
def test_malformed_file_names_line_or_option(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_delimiter_option_resolves_ambiguity(read):
    assert read("a,1;r,2;b\n", delimiter="semicolon") == [("a,1", "r,2", "b")]


def test_line_numbers_count_physical_lines(tmp_path):
    path = write_file(tmp_path / "facts.csv", f'Title\n{HEADER}a,r,"b\nc"\n\nd,r,e\n')
    table = read_triples(path)
    assert (table.line_numbers, table.format_location(1)) == ([3, 6], f"{path}, line 6")
    assert table.warnings == [f"{path}, line 1 is skipped as a title: 'Title'"]
