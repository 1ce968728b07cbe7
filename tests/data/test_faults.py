"""Tables with codes, blanks, row names and bad rows."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

import moniqua
from data.builders import everything, write
from moniqua.data import sheets
from moniqua.errors import MoniquaError
from moniqua.job.job import Job

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(5, 1, 200).round(2), RANDOM.uniform(2, 1400, 200).round(1)
STATES = RANDOM.choice(["dry", "wet"], 200)
LINES = ["a,b,label", *(f"{a:.2f},{b},{state}" for a, b, state in zip(A, B, STATES, strict=True))]


def opened(tmp_path, lines, end="\n", **options):
    """The notes of a job that is made from these lines, its settings, and the lines as its data."""
    path = tmp_path / "t.csv"
    path.write_bytes(("\n".join(lines) + end).encode(errors="surrogateescape"))
    notes = moniqua.init(tmp_path / "job", "mlp:4", path, **options)
    job = Job.load(tmp_path / "job")
    return " ".join(notes), job.settings.data, job.open_data(path)


def changed(**lines):
    return [lines.get(f"line{number}", line) for number, line in enumerate(LINES, 1)]


@pytest.mark.parametrize("size", [50, 1 << 20])
def test_a_few_bad_rows_are_skipped_counted_and_named_without_their_cells(tmp_path, monkeypatch, size):
    monkeypatch.setattr(sheets, "BLOCK_CHARACTERS", 20 * size)
    bad = {"line3": "SECRET,1,dry", "line9": "1,2", "line50": "1,2,dry,SECRET", "line70": '1,"SECRET,dry'}
    bad |= {"line90": "\0\0\0", "line120": "1,2,\udcff", "line150": "1,inf,dry"}
    _, data, dataset = opened(tmp_path, changed(**bad))
    kept = np.delete(np.arange(200), [int(name[4:]) - 2 for name in bad])
    x, y = everything(dataset)
    assert np.allclose(x, np.column_stack([A, B])[kept]) and np.array(data.classes)[y].tolist() == list(
        STATES[kept]
    )
    (warning,) = dataset.warnings
    assert "7 bad row" in warning and "row 3, column 'a'" in warning and "SECRET" not in warning
    assert all(f"row {name[4:]}" in warning for name in bad)


def test_many_bad_rows_are_refused_and_a_node_would_not_quote_them(tmp_path):
    opened(tmp_path, LINES)
    path = write(tmp_path / "bad.csv", "\n".join(LINES[:150] + ["SECRET,1,dry"] * 50) + "\n")
    with pytest.raises(MoniquaError, match=r"row 151, column 'a': 'SECRET'.* 50 of 199 rows") as caught:
        moniqua.check(tmp_path / "job", path)
    assert "row 151" in caught.value.problem.text and "SECRET" not in caught.value.problem.text


@pytest.mark.parametrize("length", range(1, len("4.25,10.5,wet")))
def test_a_half_written_last_line_is_left_out(tmp_path, length):
    _, data, dataset = opened(tmp_path, [*LINES, "4.25,10.5,wet"[:length]], end="")
    assert data.classes == ["dry", "wet"] and len(dataset) == 200
    assert "half-written" in dataset.warnings[0]


def test_a_last_number_is_whole_unless_it_has_fewer_digits_than_the_rest(tmp_path):
    lines = ["label,b,a", *(",".join(line.split(",")[::-1]) for line in LINES[1:])]
    assert len(opened(tmp_path, [*lines, "dry,1,4.25"], end="")[2]) == 201
    assert (
        moniqua.check(tmp_path / "job", write(tmp_path / "u.csv", "\n".join([*lines, "dry,1,4.2"]))).samples
        == 200
    )


@pytest.mark.parametrize(
    ("labels", "blank", "classes"),
    [
        (["dry", "wet"], ["NA", "n/a", "NaN", "?", "null"], ["dry", "wet"]),
        (["none", "-", "+"], ["NA"] * 5, ["+", "-", "none"]),
        (["0", "1"], ["NA", "-", "None", "nan", "?"], ["0", "1"]),
        (["1.5", "2.25", "0.1", "7.5", "3.3"], ["NA", "-", "None", "nan", ""], []),
    ],
)
def test_a_blank_label_is_no_class(tmp_path, labels, blank, classes):
    cells = [*np.resize(labels, 195), *blank]
    _, data, dataset = opened(
        tmp_path, ["a,label", *(f"{a},{cell}" for a, cell in zip(A, cells, strict=True))]
    )
    assert data.classes == classes and len(dataset) == 195 and "5 row(s) with no label" in dataset.warnings[0]


def test_a_class_that_is_named_na_stays_one(tmp_path):
    lines = [line.replace("dry", "NA") for line in LINES]
    assert len(opened(tmp_path, lines, classes="NA,wet")[2]) == 200


@pytest.mark.parametrize("code", ["-200", "-999.0", "9999", "-9999", "65535", "-127", "-888", "9.96921e36"])
def test_a_code_for_no_reading_is_a_blank_in_every_column(tmp_path, code):
    notes, data, dataset = opened(tmp_path, changed(**{f"line{n}": f"{code},7,dry" for n in range(2, 22)}))
    assert "no reading" in notes and data.columns[0].mean == pytest.approx(A[20:].mean())
    assert np.allclose(everything(dataset)[0][:20, 0], A[20:].mean())
    other = Job.load(tmp_path / "job").open_data(write(tmp_path / "u.csv", f"a,b,label\n5,{code},dry\n"))
    assert everything(other)[0][0, 1] == pytest.approx(data.columns[1].mean)


@pytest.mark.parametrize("value", ["255", "-50.5"])
def test_a_far_value_that_recurs_is_pointed_out_and_kept(tmp_path, monkeypatch, value):
    monkeypatch.setattr(sheets, "BLOCK_CHARACTERS", 500)
    notes, _, dataset = opened(tmp_path, changed(**{f"line{n}": f"{value},7,dry" for n in (2, 90, 190)}))
    assert "In 'a', one value recurs" in notes and f"--missing={value}." in notes
    assert everything(dataset)[0][0, 0] == float(value)


def test_a_lone_outlier_is_not_pointed_out(tmp_path):
    assert "--missing" not in opened(tmp_path, changed(line2="255,7,dry"))[0]


def test_a_value_of_a_codes_form_among_the_readings_is_one_of_them(tmp_path):
    wide = [*RANDOM.integers(-199, 999, 190), *[-200, 999] * 5]
    lines = ["a,wide,label", *(f"{-200 if n < 9 else A[n]},{wide[n]},{STATES[n]}" for n in range(200))]
    _, data, dataset = opened(tmp_path, lines)
    assert [column.missing for column in data.columns] == [[-200], []]
    assert everything(dataset)[0][:, 1].tolist() == wide and data.columns[1].mean == pytest.approx(
        np.mean(wide)
    )


def test_stated_codes_cover_words_and_labels_and_replace_the_guess(tmp_path):
    lines = changed(line2="ERR,0.0,dry", line3="err,-200,dry", line4="1,-200,unknown", line5="1,-200,wet")
    _, data, dataset = opened(tmp_path, lines, missing="ERR,0,unknown")
    means = [column.mean for column in data.columns]
    assert np.allclose(everything(dataset)[0][:2], [means, [means[0], -200]])
    assert len(dataset) == 199 and data.classes == ["dry", "wet"]


def test_a_code_that_only_a_device_has_gets_a_warning(tmp_path):
    opened(tmp_path, LINES)
    path = write(tmp_path / "u.csv", "\n".join(changed(line7="-999,1,dry")))
    assert "no reading" in moniqua.check(tmp_path / "job", path).warnings[0]


@pytest.mark.parametrize(
    ("cells", "use"),
    [
        ([f"QX {n}" if at % 9 == 0 else n for at, n in enumerate(RANDOM.integers(1e5, 1e6, 200))], "ignore"),
        ([f"C{n}" if at == 90 else n for at, n in enumerate(RANDOM.integers(1e5, 1e6, 200))], "ignore"),
        (np.resize(["1", "2", "3", "2b", "10"], 200), "category"),
        (["1O3" if at == 90 else n for at, n in enumerate(RANDOM.integers(50, 900, 200))], "number"),
    ],
)
def test_a_column_of_mostly_numeric_codes(tmp_path, cells, use):
    lines = [f"{cell},{line}" for cell, line in zip(["lot", *cells], LINES, strict=True)]
    _, data, dataset = opened(tmp_path, lines)
    assert data.columns[0].use == use and len(dataset) == 200 - (use == "number")


def test_readings_among_many_words_ask_what_the_word_means(tmp_path):
    with pytest.raises(MoniquaError, match=r"'ERR'.*--missing"):
        opened(tmp_path, changed(**{f"line{n}": "ERR,7,dry" for n in range(2, 60)}))


FRAME = pd.DataFrame({"a": A, "b": B, "label": STATES}, RANDOM.permutation(900)[:200])
R = {"quoting": csv.QUOTE_NONNUMERIC, "na_rep": "NA"}
WRITTEN = {
    "pandas": FRAME.to_csv(),
    "pandas, read and written again": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "pandas with two levels": FRAME.set_index(FRAME.index % 7, append=True).to_csv(),
    "pandas as text": FRAME.to_string(),
    "write.csv": FRAME.rename(str).to_csv(**R),
    "write.csv2": FRAME.rename(str).to_csv(sep=";", decimal=",", **R),
    "write.table": FRAME.rename(str).to_csv(sep=" ", index_label=False, **R),
    "write.table with tabs and names": FRAME.rename("car {}".format).to_csv(sep="\t", index_label=False),
}


@pytest.mark.parametrize("form", WRITTEN)
def test_row_names_are_not_learned_from(tmp_path, form):
    _, _, dataset = opened(tmp_path, [WRITTEN[form]], end="")
    assert np.allclose(everything(dataset)[0], np.column_stack([A, B])) and not dataset.warnings


def test_a_quoted_cell_may_hold_delimiters_and_line_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_CHARACTERS", 999)
    remarks = [f'{n}, "said"\nso' if n % 3 else f'{n}" pipe' for n in range(200)]
    text = FRAME.assign(remark=remarks).to_csv(index=False).replace('"3"" pipe"', '3" pipe')
    _, _, dataset = opened(tmp_path, [text], end="")
    assert np.allclose(everything(dataset)[0], np.column_stack([A, B])) and not dataset.warnings
