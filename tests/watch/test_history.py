import csv
from itertools import pairwise

import pytest

from moniqua.store import history
from moniqua.store.history import COLUMNS, History
from watch.samples import node


class Run:
    """One run of a daemon that sends 100 bytes a second, on a clock that the test moves."""

    def __init__(self, path):
        self.now, self.state, self.accuracy = 0.0, "training", None
        self.history = History(path, self.status, lambda: self.now)

    def status(self):
        return node(state=self.state, accuracy=self.accuracy, bytes_sent=int(100 * self.now))

    def spend(self, seconds, state="training", tick=0.5):
        self.state, end = state, self.now + seconds
        self.history.note(state, self.accuracy)
        while self.now < end:
            self.now += tick
            self.history.note(state, self.accuracy)
        return self


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.csv"


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


def test_seconds_and_bytes_count_on_after_a_restart(path):
    Run(path).spend(2.5).history.close()
    second = Run(path).spend(2)
    assert column(path, "bytes_sent") == ["0", "100", "200", "250", "250", "350", "450"]
    assert [row.seconds for row in second.history.rows(100)] == [0, 1, 2, 2.5, 2.5, 3.5, 4.5, 4.5]


def test_time_at_rest_writes_nothing_and_does_not_count(path):
    Run(path).spend(1).spend(1000, "paused").spend(1)
    assert column(path, "state") == ["training", "training", "paused", "training", "training"]
    assert column(path, "seconds")[-1] == "2.000"


def test_the_last_score_is_kept_under_the_time_that_the_job_ended(path):
    run = Run(path).spend(1).spend(1, "done")
    run.accuracy = 0.9123456
    run.spend(5, "done").history.close()
    assert column(path, "accuracy")[-3:] == ["", "", "0.91235"]
    assert column(path, "time")[-1] == column(path, "time")[-2]


@pytest.mark.parametrize(
    "damage",
    [b"1.0,9.0,training,1,1,,,,99999,9", b"\0" * 300 + b"\n", b"\xff,\n", b"1,nan,done,1,1,,,,-1,1\n"],
)
def test_a_torn_end_costs_only_itself(path, damage):
    Run(path).spend(2)
    path.write_bytes(path.read_bytes() + damage)
    Run(path).spend(1)
    assert column(path, "bytes_sent") == ["0", "100", "200", "200", "300"]


def test_a_file_of_another_format_is_moved_aside(path):
    path.write_text("time,other\n1,2\n")
    Run(path).spend(0)
    assert path.with_suffix(".old.csv").read_text() == "time,other\n1,2\n"
    assert path.read_text().splitlines()[0] == ",".join(COLUMNS)


def test_rows_that_could_not_be_written_are_written_later(path):
    run = Run(path).spend(1)
    path.unlink()
    path.mkdir()
    run.spend(1)
    path.rmdir()
    run.spend(1)
    assert column(path, "bytes_sent") == ["0", "100", "200", "300"]


def test_a_year_is_a_small_file_and_a_reply_is_spread_over_it(path):
    run = Run(path).spend(3600, tick=1).spend(365 * 86400, tick=1800)
    assert path.stat().st_size < 300_000
    times = [row.seconds for row in run.history.rows(100)]
    assert (times[0], times[-1]) == (0, run.now)
    assert len(times) <= 100
    assert max(after - before for before, after in pairwise(times)) < run.now / 40


def test_endless_changes_of_state_cannot_fill_the_disk(path, monkeypatch):
    monkeypatch.setattr(history, "MAX_ROWS", 50)
    run = Run(path)
    for _ in range(100):
        run.spend(0.5, "settling").spend(0.5, "done")
    times = column(path, "seconds")
    assert len(times) <= 50
    assert (times[0], times[-1]) == ("0.000", "50.000")
