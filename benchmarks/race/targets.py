"""The project's targets, and whether the results meet them."""

from collections.abc import Iterator
from statistics import mean, median
from typing import NamedTuple

from benchmarks.pages import outcome
from benchmarks.race.cases import CASES, HEADLINE, SLOW_NODE
from benchmarks.race.plan import SEEDS
from benchmarks.race.results import Results
from benchmarks.race.runs import MONIQUA
from benchmarks.race.settings import RIVALS, wanted_rivals
from benchmarks.race.standings import NAMES, Measure, Standing, percent

MAX_MIB = 310
MIN_STEP_RATE_KEPT = 0.9
MAX_POINTS_LOST = 1


class Verdict(NamedTuple):
    case: str
    target: str
    ours: str = ""
    other: str = ""
    outcome: str = "not run"


def _judged(row: Verdict, met: bool, figure: str, *sides: Standing) -> Verdict:
    """A target is neither met nor missed until every side has all its seeds."""
    complete = all(len(side.runs) == len(SEEDS) for side in sides)
    return row._replace(outcome=f"{outcome(met) if complete else 'too few seeds'}: {figure}")


def _against_rivals(results: Results, case: str, measure: Measure, share: float) -> Verdict:
    what = "time / the best rival's" if measure == "seconds" else "bytes / the leanest rival's"
    row = Verdict(CASES[case].title, f"{what}: at most {share:g}")
    ours = Standing.of(results, case, MONIQUA)
    rivals = {name: found for name in RIVALS[case] if (found := Standing.of(results, case, name))}
    if not ours or not rivals:
        return row
    # A front-runner that ended short of the goal still counts, with what it had spent by then.
    wanted = wanted_rivals(case, results.find_trial(case))
    counted = [rival for name, rival in rivals.items() if name in wanted or not rival.cost(measure).missed]
    best = min(counted or rivals.values(), key=lambda rival: rival.cost(measure).value)
    mine, theirs = ours.cost(measure), best.cost(measure)
    row = row._replace(ours=mine.show(measure), other=f"{theirs.show(measure)} ({best.name})")
    ratio = mine.value / theirs.value
    figure = f"{'under ' if theirs.missed else ''}{ratio:.3f}"
    if ours.hits < len(ours.runs):
        return row._replace(outcome=f"{outcome(False)}: {ours.hits} of {len(ours.runs)} seeds got there")
    if absent := [NAMES[name] for name in wanted if name not in rivals]:
        return row._replace(outcome=f"{figure}, without {' or '.join(absent)}")
    if theirs.missed and ratio > share:
        return row._replace(outcome=f"not settled: {figure}")
    return _judged(row, ratio <= share, figure, ours, best, *(rivals[name] for name in wanted))


def _memory(results: Results) -> Verdict:
    row = Verdict(CASES[HEADLINE].title, f"a node's peak memory: under {MAX_MIB} MiB")
    if not (ours := Standing.of(results, HEADLINE, MONIQUA)):
        return row
    row = row._replace(ours=f"{ours.peak_mib} MiB")
    return _judged(row, ours.peak_mib < MAX_MIB, f"{ours.peak_mib - MAX_MIB:+d} MiB", ours)


def _slow_node(results: Results) -> Iterator[Verdict]:
    even, slow = (Standing.of(results, case, MONIQUA) for case in (HEADLINE, SLOW_NODE))
    rate = Verdict(
        CASES[SLOW_NODE].title, f"the others keep {MIN_STEP_RATE_KEPT:.0%} of their steps a second"
    )
    accuracy = Verdict(rate.case, f"accuracy within {MAX_POINTS_LOST} point of an even fleet's")
    if not even or not slow:
        yield from (rate, accuracy)
        return
    before, after = (median(mean(run.step_rates[:-1]) for run in side.runs) for side in (even, slow))
    rate = rate._replace(ours=f"{after:.1f} steps/s", other=f"{before:.1f} steps/s (even fleet)")
    yield _judged(rate, after >= MIN_STEP_RATE_KEPT * before, f"{after / before:.0%}", even, slow)
    accuracy = accuracy._replace(ours=percent(slow.accuracy), other=f"{percent(even.accuracy)} (even fleet)")
    if slow.accuracy is None or even.accuracy is None:
        yield accuracy._replace(outcome=f"{outcome(False)}: a run did not end")
    else:
        lead = round(slow.accuracy - even.accuracy, 2)
        yield _judged(accuracy, lead >= -MAX_POINTS_LOST, f"{lead:+.2f} points", even, slow)


def _exports(results: Results) -> Verdict:
    row = Verdict("All", "every node exports the same bytes")
    runs = [run for case in CASES if (ours := Standing.of(results, case, MONIQUA)) for run in ours.runs]
    same = sum(run.same_exports is True for run in runs)
    return (
        row._replace(ours=f"{same} of {len(runs)} runs", outcome=outcome(same == len(runs))) if runs else row
    )


def verdicts(results: Results) -> Iterator[Verdict]:
    for name, case in CASES.items():
        if case.time_share:
            yield _against_rivals(results, name, "seconds", case.time_share)
        if case.bytes_share:
            yield _against_rivals(results, name, "megabytes", case.bytes_share)
    yield from _slow_node(results)
    yield _memory(results)
    yield _exports(results)
