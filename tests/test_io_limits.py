"""Input beyond a size limit is refused before it is expanded in memory."""

import gzip
import json
import tracemalloc

import pandas
import pytest
from table_files import COLUMNS, RING, format_rows, read_facts, write_file

from neuralkg_sf import UserError
from neuralkg_sf.data.io import limits


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"a,r,b\n", "50,000,000 rows"), (b"x", "line 1: longer than")],
)
def test_gzip_bomb_is_refused_in_constant_memory(tmp_path, line, message):
    member = gzip.compress(line * (2**23 // len(line)))
    path = write_file(tmp_path / "facts.csv.gz", member * 1024)  # 8 GiB
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read_facts(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("file_name", ["f.csv", "f.csv.gz", "f.parquet", "f.xlsx", "f.jsonl"])
@pytest.mark.parametrize(
    ("limit", "value", "unit"),
    [
        ("MAX_BYTES", 30_000, "uncompressed bytes"),
        ("MAX_ROWS", 29, "rows"),
        ("MAX_CELLS", 80, "cells"),
    ],
)
def test_limit_applies_to_format(tmp_path, monkeypatch, file_name, limit, value, unit):
    frame, path = pandas.DataFrame(RING, columns=COLUMNS), tmp_path / file_name
    frame["head"] += "x" * 5000
    if file_name.endswith("jsonl"):
        frame.to_json(path, orient="records", lines=True)
    else:
        writers = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
        writers.get(path.suffix, frame.to_csv)(path, index=False)
    assert len(read_facts(path)) == 30
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(UserError, match=f"limit of {value:,} {unit}"):
        read_facts(path)


def test_sparse_tables_are_refused_before_padding(tmp_path):
    wide_row = "a,r,b" + "," * 90_000 + "x\n"
    records = "\n".join(json.dumps({f"key{index}": 1}) for index in range(20_000))
    for name, content in (("f.csv", format_rows(RING * 100) + wide_row), ("f.jsonl", records)):
        with pytest.raises(UserError, match="limit of 250,000,000 cells"):
            read_facts(write_file(tmp_path / name, content))
