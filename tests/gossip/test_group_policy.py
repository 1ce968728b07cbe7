"""Each rule by which a group picks the terms of its next pass."""

import numpy as np
import pytest

from moniqua.gossip.mixing.group import policy
from moniqua.gossip.mixing.group.gauges import SkewGauge
from moniqua.gossip.settings import GossipSettings
from moniqua.v1.peer_pb2 import PassTerms, Tally


def terms_after(passes, seconds, skew=0.9, adaptive=False, **settings):
    """The terms at the end of a job, with steps of 10 ms. `seconds` gives a pass's time from its rank."""
    rules = policy.Policy(GossipSettings(**settings), adaptive)
    terms, tally = (
        rules.first_terms(),
        Tally(timed=1, log_seconds=np.log(0.01), slowest_seconds=0.01, skew=skew),
    )
    for number in range(passes):
        terms = rules.next_terms(terms, tally, seconds(terms.rank), passes, number / passes)
    return terms


@pytest.mark.parametrize(
    ("passes", "seconds", "rank", "bits"),
    [
        (150, lambda rank: 0.03, 4, 3),  # A short job stays at the lowest rank.
        (400, lambda rank: 0.03, 16, 4),
        (2000, lambda rank: 0.03, 32, 5),
        (2000, lambda rank: 0.001 + 0.025 * rank, 16, 4),  # The link sets the limit.
        (30, lambda rank: 0.011, 32, 5),  # Passes cost next to nothing beside a step.
        (100, lambda rank: 0.01 + 0.0002 * rank, 16, 4),
    ],
)
def test_the_rank_grows_with_the_job_and_at_once_where_passes_are_cheap(passes, seconds, rank, bits):
    terms = terms_after(passes, seconds)
    assert (terms.rank, terms.bits) == (rank, bits)


def test_adamw_never_has_a_low_rank():
    assert terms_after(100, lambda rank: rank, adaptive=True).rank == 16


def test_the_rank_falls_when_the_link_slows_down():
    terms = PassTerms(rank=32, pass_seconds=1, base_seconds=0.1, slowest_seconds=0.01)
    assert policy.next_rank(terms, 4, 32) == 28


def test_a_given_rank_and_bits_are_kept():
    terms = terms_after(500, lambda rank: 0.011, rank=7, bits=2)
    assert (terms.rank, terms.bits) == (7, 2)


@pytest.mark.parametrize(
    ("local", "skew", "unmeasured", "then"),
    [
        (False, 0.1, False, True),
        (False, 0.1, True, False),
        (False, 0.3, False, False),
        (True, 0.3, True, True),
        (True, 0.5, False, False),
    ],
)
def test_local_steps_need_every_node_to_be_even(local, skew, unmeasured, then):
    assert policy.takes_local_steps(local, Tally(skew=skew, unmeasured=unmeasured)) == then


@pytest.mark.parametrize(("skew", "every", "steps"), [(0, "auto", 12), (0, 500, 500), (0.9, 500, 1)])
def test_every_applies_only_on_even_data(skew, every, steps):
    assert terms_after(3, lambda rank: 0.03, skew=skew, every=every).steps == steps


@pytest.mark.parametrize(("step", "steps", "seconds"), [(0, 1, 5), (0.01, 1, 0.25), (2, 1, 8), (2, 12, 30)])
def test_how_long_a_pass_waits_for_a_step(step, steps, seconds):
    assert policy.patience_seconds(PassTerms(step_seconds=step, steps=steps)) == seconds


@pytest.mark.parametrize(("local", "counts"), [(False, [0]), (True, [4, 3, 2, 1, 0])])
def test_only_local_steps_need_closing_passes(local, counts):
    terms = PassTerms(local=local)
    assert [(terms := policy.closing_terms(terms)).closing for _ in counts] == counts


@pytest.mark.parametrize(("lean", "skew"), [(0, 0), (1, 0.5), (3, 0.9)])
def test_skew_is_the_lasting_share_of_a_nodes_lean_away_from_the_mean(lean, skew):
    gauge, rng = SkewGauge(), np.random.default_rng(0)
    lasting = lean * rng.standard_normal(2000)
    for count in range(30):
        assert (gauge.skew is None) == (count < 12)
        gauge.learn((lasting + rng.standard_normal(2000)).astype(np.float32))
    assert gauge.skew == pytest.approx(skew, abs=0.03)
