"""Each rule of the pairwise policy, on a node that has one neighbour and takes no steps of itself."""

from types import SimpleNamespace

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.mixing.policy import TIGHT_TOLERANCE, TOLERANCE, Policy
from moniqua.v1.peer_pb2 import Terms

TOTAL = 10_000


class Case:
    def __init__(self, skewed=True, step=0.01, steps=100, rate=1e6, gap=0.0, **settings):
        net = Network(total=TOTAL, step=10**6, shape=(256, 256), delay=0, group=2, **settings)
        self.node, _ = net.fleet(2)
        net.run(2)
        parts, (self.link,) = self.node.parts, self.node.links
        self.policy, self.partner = Policy(parts), parts.broker.partner(self.link)
        parts.beats.gap = lambda link: gap
        self.partner.time_transfer(rate, 1)
        for _ in range(steps):
            parts.census.count_own_step(step, kept=True)
        directions = np.eye(2, dtype=np.float32)
        for turn in range(100):
            self.policy.learn_direction(self.link, directions[0 if skewed else turn % 2])

    def finish_pass(self, size, seconds, removed):
        transfer = SimpleNamespace(removed=removed, bases={}, seed=1)
        self.partner.record(
            SimpleNamespace(kind=Terms.PASS, started=0, bytes=size, transfer=transfer), 0, seconds
        )

    def spend(self, cpu_a_pass):
        for count in range(4, 400, 4):
            self.policy.learn_cost(count * cpu_a_pass, count)


@pytest.mark.parametrize(("skewed", "rules"), [(False, (0, 10, 30, 0, 4)), (True, (1, 3, 6, 1.5, 5))])
def test_skew_sets_the_pace_the_patience_the_lookahead_and_the_bits(skewed, rules):
    case = Case(skewed)
    policy, bits = case.policy, case.policy.pass_terms(case.link).bits
    assert (policy.skew, policy.pace(), policy.patience(), policy.lookahead(), bits) == rules


@pytest.mark.parametrize(("skewed", "every", "pace"), [(False, 500, 500), (True, 500, 10), (True, 2, 2)])
def test_a_fixed_pace_is_capped_on_skewed_data(skewed, every, pace):
    assert Case(skewed, every=every).policy.pace() == pace


def test_a_paused_node_does_not_look_ahead():
    case = Case()
    case.node.pause()
    case.node.advance()
    assert case.policy.lookahead() == 0


@pytest.mark.parametrize(("cpu", "pace"), [(0.5, 10), (0.1, 5), (0.001, 10 / 3)])
def test_passes_that_are_cheap_beside_a_step_come_more_often(cpu, pace):
    case = Case(skewed=False, step=1)
    case.spend(cpu)
    assert case.policy.pace() == pytest.approx(pace)


@pytest.mark.parametrize(
    ("conditions", "cpu", "rank"),
    [
        ({"rate": 1e7}, 1e-4, 16),
        ({"rate": 1e7}, 0.002, 8),
        ({"rate": 1e7}, 0.1, 4),
        ({"rate": 1e6}, 1e-4, 8),
        ({"rate": 1e4}, 1e-4, 4),
        ({"rate": 1e7, "skewed": False}, 1e-4, 4),
        ({"rate": 1e4, "rank": 7}, 0.1, 7),
    ],
)
def test_the_rank_is_what_the_link_and_the_measured_cpu_afford(conditions, cpu, rank):
    case = Case(**conditions)
    case.spend(cpu)
    assert case.policy.rank(case.link) == rank


@pytest.mark.parametrize(("rate", "tolerance"), [(1e9, TIGHT_TOLERANCE), (16_500, 0.06), (100, TOLERANCE)])
def test_the_tolerance_widens_with_the_cost_of_a_sweep(rate, tolerance):
    case = Case(rate=rate)
    assert case.policy.tolerance(case.link) == pytest.approx(tolerance, rel=0.01)


@pytest.mark.parametrize(
    ("skewed", "steps", "gap", "waited", "due"),
    [
        (True, 100, 0.01, 100, False),  # The two agree.
        (True, 100, 0.5, 0.5, False),
        (True, 100, 0.5, 0.7, True),  # A sweep takes 33 ms, which is 5% of this.
        (True, 7000, 0.5, 0, True),
        (True, 7000, 0.2, 0, False),
        (False, 9500, 0.5, 0, False),
        (False, 9998, 0.5, 0, True),  # The steps that are left take less than the sweep.
    ],
)
def test_when_a_sweep_is_due(skewed, steps, gap, waited, due):
    case = Case(skewed, steps=steps, gap=gap)
    case.policy.sweep_is_due(case.link, 0)
    assert case.policy.sweep_is_due(case.link, waited) == due


@pytest.mark.parametrize(
    ("seconds", "share", "better"), [(0.001, 0.1, True), (0.001, 0.005, False), (1, 0.1, False)]
)
def test_a_pass_is_better_only_if_it_removed_more_for_both_its_bytes_and_its_time(seconds, share, better):
    case = Case(gap=1)
    case.partner.sweep_seconds = 0.1
    case.finish_pass(1000, seconds, share * case.node.parts.weights.travelled**2)
    assert case.policy.pass_is_better(case.link) == better


@pytest.mark.parametrize(
    ("conditions", "bits"),
    [
        ({"gap": 0.031}, 2),
        ({"gap": 0.045}, 3),
        ({"gap": 1}, 4),
        ({"gap": 1, "rate": 1e8}, 6),
        ({"gap": 1, "rank": 0}, 3),
        ({"gap": 1, "bits": 1}, 1),
        ({"gap": 1, "codec": "float32"}, 32),
    ],
)
def test_a_sweep_has_enough_bits_to_agree_in_one_go(conditions, bits):
    case = Case(**conditions)
    assert case.policy.sweep_terms(case.link).bits == bits
