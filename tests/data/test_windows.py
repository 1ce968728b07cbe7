"""Logs. The column n holds each row's own number, so a window shows which rows it was cut from."""

import numpy as np
import pandas as pd
import pytest

from data.builders import everything, spec, write
from moniqua.data import Shard, dates, open_data, opening, sheets, spool, windows
from moniqua.data.columns import survey_columns
from moniqua.data.ranges import Ranges
from moniqua.data.settings import DataSettings
from moniqua.errors import MoniquaError


def log(rows, first=0, label="a"):
    n = np.arange(first, first + rows)
    return pd.DataFrame({"time": n / 10, "n": n, "level": np.sin(n / 30).round(4), "label": label})


def saved(path, frame, **options):
    path.parent.mkdir(exist_ok=True)
    frame.to_csv(path, index=False, **options)
    return path


def job(path, shape=None, loss="cross-entropy", **data):
    plan = survey_columns([path], DataSettings(**data), keep=["n"])
    found = {"label": plan.label, "columns": plan.columns, "time": plan.time, "max_gap": plan.max_gap}
    found |= {"classes": ["a", "b", "c"]} if loss == "cross-entropy" else {}
    return spec(shape, None, loss, **data | found | {"period": plan.period})


def rows_of(dataset):
    return everything(dataset)[0][..., 0].astype(int)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_CHARACTERS", 3000)
    monkeypatch.setattr(windows, "_SCAN_ROWS", 37)
    monkeypatch.setattr(spool, "SPOOL_BYTES", 100)


@pytest.mark.parametrize("seed", range(4))
def test_windows_are_those_cut_by_hand(tmp_path, small_pieces, seed):
    random = np.random.default_rng(seed)
    window, stride = int(random.integers(2, 12)), int(random.integers(1, 15))
    stretches, files = [], [[], [], []]
    for at in range(18):  # Each ends with a gap, a change of label, a bad row or the end of its file.
        ending, first = at % 3, stretches[-1].n.iloc[-1] + 1 if stretches else 0
        label = "abc"[(at + 1) // 3 % 3]
        stretches.append(log(int(random.integers(5, 90)), first, label))
        stretches[-1]["time"] += 0.1 * ((at + 2) // 3)
        stretches[-1].loc[::2, "label"] = label + " "
        files[at // 6] += [stretches[-1].to_csv(index=False, header=at % 6 == 0), "oops\n" * (ending == 2)]
    for at, parts in enumerate(files):
        write(tmp_path / f"day{at * 5}.csv", "".join(parts))
    write(tmp_path / "day99.csv", "time,n,level,label\n")
    x, y = everything(open_data(tmp_path, job(tmp_path, window=window, stride=stride)))
    cut = [one[at : at + window] for one in stretches for at in range(0, len(one) - window + 1, stride)]
    assert np.allclose(x, [one[["n", "level"]] for one in cut])
    assert y.tolist() == ["abc".index(one.label.iloc[0].strip()) for one in cut]


def test_a_forecast_lies_ahead_and_needs_only_its_own_label(tmp_path, small_pieces):
    frame = log(300).drop(columns="label")
    frame.loc[100, "level"] = np.nan
    frame.loc[200:, "time"] += 60
    path = saved(tmp_path / "t.csv", frame)
    x, y = everything(open_data(path, job(path, loss="squared-error", window=5, ahead=3, label="level")))
    ends = [row for row in range(7, 300) if row != 100 and not 200 <= row < 207]
    assert (x[:, -1, 0] + 3).tolist() == ends and np.allclose(y, frame.level[ends])
    assert np.allclose(x[0, :, 1], frame.level[:5])


MOMENTS = pd.Timestamp("2024-02-01 23:59:00") + pd.to_timedelta(np.r_[0:100, 130:200], "s")
SPELLINGS = {
    form: {"time": MOMENTS.strftime(form)}
    for form in (
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f+01:00", "%Y/%m/%d %H:%M:%S", "%d.%m.%Y %H:%M:%S"),
        *("%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%y %H:%M:%S", "%d-%b-%Y %H:%M:%S"),
        *("%b %d, %Y %H:%M:%S", "%Y%m%d%H%M%S", "%a %b %d %H:%M:%S %Y"),
    )
}
SPELLINGS |= {unit: {"timestamp": MOMENTS.as_unit(unit).astype("int64")} for unit in ("s", "ms", "ns")}
SPELLINGS["apart"] = {"Date": MOMENTS.strftime("%d/%m/%Y"), "Time": MOMENTS.strftime("%H.%M.%S")}
SPELLINGS["of day"] = {"time": (MOMENTS - pd.Timedelta("1h")).strftime("%H:%M:%S")}


@pytest.mark.parametrize("form", SPELLINGS)
def test_times_show_the_same_gap_however_they_are_spelt(tmp_path, form):
    path = saved(tmp_path / "t.csv", log(170).drop(columns="time").assign(**SPELLINGS[form]))
    wanted = job(path, window=10)
    assert (wanted.data.period, wanted.data.max_gap) == (1, 1.5)
    assert rows_of(open_data(path, wanted))[:, 0].tolist() == [*range(91), *range(100, 161)]


@pytest.mark.parametrize(
    ("cell", "order"),
    [
        ("2024-02-29T13:05:09.250Z", "mdY"),
        ("2024-02-29 08:35:09.25-04:30", "mdY"),
        ("2/29/2024 1:05:09.250\u202fPM", "mdY"),
        ("29.02.24 13.05.09,25", "dmY"),
        ("24-02-29_13-05-09.25", "Ymd"),
        ("Thu, 29 February 2024 14:05:09.25 +0100", "mdY"),
        ("20240229T130509.25", "mdY"),
    ],
)
def test_a_time_has_its_true_value(cell, order):
    found = dates.seconds(np.array([cell.encode(), cell.replace("29", "30").encode(), b"", b"soon"]), order)
    assert found[0] == pd.Timestamp("2024-02-29 13:05:09.25").timestamp() and np.isnan(found[1:]).all()


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2024-01-01", periods=200).strftime("%d/%m/%Y"),
        pd.date_range("2001-01-01", periods=200, freq="MS").strftime("%m/%d/%Y"),
        np.arange(200) // 7,
        np.arange(200) + np.random.default_rng(0).uniform(-0.3, 0.3, 200),
    ],
    ids=["weekends", "months", "coarse clock", "jitter"],
)
def test_routine_steps_are_no_gaps(tmp_path, times):
    path = saved(tmp_path / "t.csv", log(200).assign(time=times))
    assert len(open_data(path, job(path, window=20, time="time"))) == 181


def test_a_log_that_cannot_be_cut_says_why(tmp_path):
    wanted = job(saved(tmp_path / "t.csv", log(100)), window=20)
    for frame, message in [
        (log(100)[::-1], "run backwards"),
        (log(19), "no stretch of 20 rows.* has 19"),
        (log(100)[::2], "max_gap"),
        (log(100).assign(time="soon"), "row 2, column 'time': 'soon' is not a time"),
    ]:
        with pytest.raises(MoniquaError, match=message):
            open_data(saved(tmp_path / "u.csv", frame), wanted)
    faster = saved(tmp_path / "u.csv", log(100).assign(time=np.arange(100) / 40))
    assert "4 times more often" in open_data(faster, wanted).warnings[0]


@pytest.mark.parametrize("share", ["auto", 0.2])
@pytest.mark.parametrize("ahead", [0, 6])
def test_no_shard_trains_on_a_row_that_any_holds_out(tmp_path, share, ahead):
    path = saved(tmp_path / "t.csv", log(6000, label=np.repeat(["a", "b", "c"], 2000)))
    wanted, used = job(path, window=10, stride=3, ahead=ahead), [set(), set()]
    for index in range(2):
        for rows, part in zip(
            used, open_data(path, wanted, Shard(index, 2)).split_holdout(share), strict=True
        ):
            rows.update((rows_of(part)[:, :1] + np.arange(10 + ahead)).ravel())
            assert len(np.concatenate(list(part.targets()))) == len(part)
    assert not used[0] & used[1] and len(used[0]) > 4500 and len(used[1]) > 450
    assert {row // 2000 for row in used[1]} == {0, 1, 2}


def test_a_growing_log_never_holds_out_a_row_that_has_trained(tmp_path):
    saved(tmp_path / "logs" / "b.csv", log(3000))
    wanted = job(tmp_path / "logs", window=4)
    before = [
        set(rows_of(part).ravel()) for part in open_data(tmp_path / "logs", wanted).split_holdout("auto")
    ]
    saved(tmp_path / "logs" / "b.csv", log(9000))
    saved(tmp_path / "logs" / "c.csv", log(3000, 9000))
    held = set(rows_of(open_data(tmp_path / "logs", wanted).split_holdout("auto")[1]).ravel())
    assert not held & before[0] and len(held & before[1]) > len(before[1]) / 2


@pytest.mark.parametrize(
    ("shape", "first"),
    [((3, 2), [0, 0, 1, 5]), ((2, 3), [0, 1, 2, 0]), ((2, None), [0, 1, 2, 0]), ((6,), [0, 0, 1, 5])],
)
def test_a_window_takes_the_layout_of_the_model(tmp_path, shape, first):
    path = saved(tmp_path / "t.csv", log(50).assign(level=5 * np.arange(50) % 11))
    assert everything(open_data(path, job(path, shape, window=3)))[0][0].ravel()[:4].tolist() == first


def test_a_long_table_gives_the_samples_and_holdout_of_a_short_one(tmp_path, small_pieces, monkeypatch):
    path = saved(tmp_path / "t.csv", log(900, label=np.resize(["a", "b", "c"], 900)))
    short = open_data(path, wanted := job(path)).split_holdout("auto")
    monkeypatch.setattr(opening, "MOST_INDEXED", 10)
    long = open_data(path, wanted).split_holdout("auto")
    assert isinstance(long[0], windows.Windows)
    for one, other in zip(short, long, strict=True):
        assert all(map(np.array_equal, everything(one), everything(other)))
    drawn = next(long[0].batches(len(long[0]), np.random.default_rng(0)))
    assert sorted(drawn.inputs["x"][:, 0]) == list(rows_of(long[0]))
    assert (drawn.inputs["x"][:, 0] % 3 == drawn.targets).all()


def test_init_points_to_windows_only_for_a_log(tmp_path):
    frame = log(400, label=np.repeat(["a", "b"], 200))
    for table, hinted in ((frame, True), (frame.sample(frac=1, random_state=0), False)):
        notes = survey_columns([saved(tmp_path / "t.csv", table)], DataSettings()).notes
        assert ("--window" in " ".join(notes)) == hinted


def test_init_says_when_several_series_take_turns(tmp_path):
    stacked = pd.concat([log(100).assign(device=name) for name in ("left", "right")])
    for table, said in ((stacked, False), (stacked.sort_values("time", kind="stable"), True)):
        notes = survey_columns([saved(tmp_path / "t.csv", table)], DataSettings(window=5)).notes
        assert ("several 'device' take turns" in " ".join(notes)) == said


def test_ranges_behave_as_sets():
    random = np.random.default_rng(0)
    for _ in range(50):
        one, other = (np.flatnonzero(random.random(40) < random.random()) for _ in range(2))
        both = Ranges.of([one[:5], one[5:]]) & Ranges.of([other])
        assert both[np.arange(len(both))].tolist() == np.intersect1d(one, other).tolist()
        limits = np.arange(-2, 125)
        assert Ranges.of([3 * one], 3).below(limits).tolist() == np.searchsorted(3 * one, limits).tolist()
