import re

import numpy as np
import pytest

from data.builders import everything, spec, write
from moniqua.data import cells, open_data, sheets
from moniqua.data.columns import survey_columns
from moniqua.data.grid import Grid, cell_ends
from moniqua.data.settings import DataSettings
from moniqua.errors import MoniquaError

CLEAN = "temp,load,site,label\n1.5,1200.25,north,ok\n-2.5,3400.5,south,worn\n,900,north,ok\n4,1000,south,ok\n"
X = [[1.5, 1200.25, 1, 0], [-2.5, 3400.5, 0, 1], [1, 900, 1, 0], [4, 1000, 0, 1]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200").replace("3400", "3.400").replace("1000", "1.000"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"').replace("1000", '"1,000"'),
    "title": "Line 4, night shift;;;\nExported;2024-03-01;;\n;;;\n" + GERMAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "padding": CLEAN.replace(",", " , "),
    "other spellings": CLEAN.replace("-2.5", "(2.5)").replace("\n,", "\nN/A,").replace("4,", "4.0E+00,"),
    "joined logs": CLEAN.replace("\n,900", "\ntemp,load,site,label\n,900"),
    "total": CLEAN + "Total,6500.75,,4\n",
}


def surveyed(path, **options):
    plan = survey_columns([path], DataSettings(), **options)
    return plan.label, plan.columns


def job_spec(tmp_path, **data):
    label, columns = surveyed(write(tmp_path / "clean.csv", CLEAN))
    return spec((4,), (2,), classes=["ok", "worn"], label=label, columns=columns, **data)


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    wanted, path = job_spec(tmp_path), write(tmp_path / "t.csv", SAVED[form])
    assert surveyed(path) == (wanted.data.label, wanted.data.columns)
    x, y = everything(open_data(path, wanted))
    assert x.tolist() == X and y.tolist() == [0, 1, 0, 0]


def test_order_case_classes_and_scaling_are_the_jobs(tmp_path):
    path = write(tmp_path / "t.csv", "LABEL,extra,Site,Load,TEMP\nWorn,7,SOUTH,3400.5,-2.5\n")
    x, y = everything(open_data(path, job_spec(tmp_path, normalize="standard")))
    temps, loads = [1.5, -2.5, 4], [row[1] for row in X]
    expected = [(-2.5 - 1) / np.std(temps), (3400.5 - np.mean(loads)) / np.std(loads), 0, 1]
    assert np.allclose(x, [expected], rtol=1e-5) and y.tolist() == [1]


def test_what_is_passed_over_is_counted(tmp_path):
    path = write(tmp_path / "t.csv", CLEAN + "1,2,west,ok\n1,2,north,\n")
    dataset = open_data(path, job_spec(tmp_path))
    assert everything(dataset)[0].tolist() == [*X, [1, 2, 0, 0]]
    assert re.search(r"1 cell.* row 6.* 1 row.* no label.* row 7", " ".join(dataset.warnings))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("worn", "torn"), r"t\.csv, row 3: the label 'torn' is not one of .*'ok', 'worn'"),
        ("Title\n\n" + CLEAN.replace("900", "9oo"), r"t\.csv, row 6, column 'load': '9oo' is not a number"),
        (CLEAN.replace("900", "inf"), "row 4, column 'load'"),
        (CLEAN.replace("900", "9_0"), "row 4, column 'load'"),
        (CLEAN.replace("load", "lode"), r"t\.csv, row 1: there is no column 'load'"),
        (CLEAN.replace("site", "temp"), "2 columns are named 'temp'"),
        (CLEAN.replace("1.5", "1,5"), r"row 2: 5 cell\(s\) under a header of 4"),
        (CLEAN + "1,2\n", r"row 6: 2 cell\(s\)"),
        (CLEAN.replace("worn", '"worn'), "row 3: .* Close each quote"),
        ('temp,load,site,label\n1,"1,200",north,ok\n', "decimal mark or a thousands mark"),
        ("temp;load;site;label\n1;1.200;north;ok\n1;900;north;ok\n", "decimal mark or a thousands mark"),
        ("1,2,3,0\n4,5,6,1\n", "no header"),
        ("temp,load,site,label\n", "no rows"),
        ("", "is empty"),
        (CLEAN.replace("worn", "\x1b[2J"), r"'\\x1b\[2J'"),
        ("a," * 10_001 + "\n", "over 10,000 columns"),
        ("a" * (1 << 20), "a line of over"),
    ],
    ids=range(17),
)
def test_a_fault_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(MoniquaError, match=message):
        open_data(write(tmp_path / "t.csv", text), job_spec(tmp_path))


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN.replace("north", "Köln"), "cp1252")
    with pytest.raises(MoniquaError, match="CSV UTF-8"):
        open_data(tmp_path / "t.csv", job_spec(tmp_path))


def test_each_kind_of_column_is_recognised_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_CHARACTERS", 1)
    values = np.random.default_rng(0).normal(1e6, 0.5, 200)
    lines = [",sensorId,when,logged,remark,volts,spare,mode,on,cycle time,Class"] + [
        f"{i},{i * 7 % 5},2024-01-01 10:{i % 60:02},{1_700_000_000 + 9 * i},seen {i},5,,{'abc'[i % 3]},"
        f"{i % 2 == 0},{value},{i % 2}"
        for i, value in enumerate(values)
    ]
    path = write(tmp_path / "t.csv", "\n".join(lines))
    label, columns = surveyed(path)
    assert label == ["Class"]
    assert [column.reason or column.use for column in columns] == [
        *("id", "id", "timestamp", "timestamp", "free text", "constant", "empty"),
        *("category", "number", "number"),
    ]
    assert columns[-1].std == pytest.approx(values.std(), rel=1e-5)
    _, chosen = surveyed(path, ignore=["MODE"], keep=["sensorid"])
    assert [column.name for column in chosen if column.width] == ["sensorId", "on", "cycle time"]
    _, widened = surveyed(path, width=6)
    assert widened[5].use == "number"


def test_an_axis_named_y_is_not_taken_for_the_label(tmp_path):
    with pytest.raises(MoniquaError, match="--label"):
        surveyed(write(tmp_path / "t.csv", "x,y,z,activity\n1,2,3,walk\n"))


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("0.125", ",", 0.125),
        ("1\u202f234,5", None, 1234.5),
        ("\u22121,5e2", ",", -150),
        ("50%", ".", 0.5),
        ("$1,200", ".", 1200),
        ("2.5-", ".", -2.5),
        ("TRUE", ".", 1),
    ],
)
def test_numbers_as_spreadsheets_dress_them(cell, mark, value):
    assert cells.numbers([cell], mark).tolist() == [value]


@pytest.mark.parametrize("mark", [".", ",", None])
def test_every_way_of_reading_numbers_agrees(mark):
    random = np.random.default_rng(0)
    made = ["".join(random.choice([*"0123456789" * 2, *"+-.,eE _"], n % 9)) for n in range(4000)]
    made += [
        repr(value) for value in (random.normal(size=500) * 10.0 ** random.integers(-45, 45, 500)).tolist()
    ]
    made += ["NA", "1" * 25, "0." + "0" * 20 + "5", "1e", "1e+", "1e999999999999999999999", "-", "."]
    data = "".join(f"x;{cell}\n" for cell in made).encode()
    grid, wanted = Grid(data, cell_ends(data, ";")[0], 2), cells.numbers(made, mark)
    for compiled in (False, True):
        assert np.allclose(grid.numbers(1, mark, cells.NO_CODES, compiled), wanted, 1e-15, 0, equal_nan=True)
    for cell, value in zip(made[::5], wanted[::5], strict=True):
        quick = cells.plain_numbers(np.array([cell.encode()]), mark)
        assert quick is None or np.array_equal(quick, [value], equal_nan=True), cell


def test_a_column_in_another_unit_gets_a_warning(tmp_path):
    path = write(tmp_path / "t.csv", "temp,load,site,label\n274.5,1000,north,ok\n")
    assert re.search("'temp'.*Check the unit", open_data(path, job_spec(tmp_path)).warnings[0])
