"""Rolling back, and what may never reach the weights or a checkpoint."""

from math import nan

import numpy as np
import pytest

from gossip.network import Network
from moniqua.errors import Code, MoniquaError
from moniqua.gossip.phases import Phase
from moniqua.gossip.recovery import MAX_ROLLBACKS, Recovery
from moniqua.gossip.steps import Step, Stepper
from moniqua.simulation.learners import NO_BATCH


def codes(node):
    return {warning.code for warning in node.warnings}


@pytest.mark.parametrize(
    ("step", "travelled", "stranded", "rolls_back"),
    [
        (Step(bad_losses=9), 1, False, False),
        (Step(bad_losses=10), 1, False, True),
        (Step(bad_losses=1), 1, True, True),
        (Step(), 1, True, False),
        (Step(), 1999, False, False),
        (Step(), 2001, False, True),
        (Step(), nan, False, True),
    ],
)
def test_what_counts_as_divergence(step, travelled, stranded, rolls_back):
    recovery = Recovery()
    recovery.accept(1)
    recovery.stepped(Step(taken=True))
    assert recovery.must_roll_back(step, travelled, stranded) == rolls_back


@pytest.mark.parametrize(("good_steps", "exhausted"), [(1000, True), (1001, False)])
def test_rollbacks_far_apart_are_forgiven(good_steps, exhausted):
    recovery = Recovery()
    for _ in range(MAX_ROLLBACKS):
        for _ in range(good_steps):
            recovery.stepped(Step(taken=True))
        assert recovery.must_roll_back(Step(bad_losses=10), 0, False)
    assert recovery.exhausted == exhausted


def test_a_node_whose_weights_turn_nan_rolls_back_and_ends_with_the_rest():
    net = Network(total=600)
    sick, *healthy = net.fleet(3)
    net.reach(100)
    sick.save()
    sick.weights[:] = nan
    with np.errstate(all="ignore"):
        net.finish(within=120)
    assert [node.rollbacks for node in (sick, *healthy)] == [1, 0, 0] and Code.ROLLED_BACK in codes(sick)
    assert net.one_model()


def test_a_node_that_keeps_exploding_fails_with_its_last_good_weights():
    net = Network(total=10**4, min_nodes=1)
    (node,) = net.fleet(1)
    net.reach(20)
    node.save()
    net.on_step = lambda node, gradient: gradient.fill(1e6)
    net.wait(lambda: node.phase is Phase.FAILED)
    net.run(1)
    assert node.rollbacks == MAX_ROLLBACKS and codes(node) == {Code.TRAINING_FAILED}
    assert (node.weights == node.checkpoint.weights).all()


@pytest.mark.parametrize(("own", "donated", "rolls_back"), [(1e6, 1, True), (1, 1e4, False)])
def test_a_leap_counts_as_a_rollback_unless_it_came_with_a_peers_weights(own, donated, rolls_back):
    net = Network(total=100, min_nodes=1)
    (ahead,) = net.fleet(1)
    net.finish()
    ahead.weights[:] *= donated
    ahead.parts.weights.measure()
    ahead.restart()
    net.settings = net.settings.model_copy(update={"min_nodes": 2})
    behind = net.add("behind", "n0").start()
    behind.weights[:] *= own
    net.wait(lambda: behind.adoptions)
    net.run(1)
    assert (Code.ROLLED_BACK in codes(behind)) == rolls_back


def test_exploded_weights_never_replace_a_checkpoint():
    node = Network().add("a").start()
    node.save()
    node.weights[:] *= 1e6
    with pytest.raises(MoniquaError, match="last good checkpoint was kept"):
        node.save()


def test_a_gradient_from_before_a_rollback_never_lands_on_the_restored_weights():
    net = Network(total=10**4, min_nodes=1)
    (node,) = net.fleet(1)
    net.reach(10)
    node.save()
    stepper = Stepper(node.model, node.parts.weights)
    stepper.begin(NO_BATCH, node.gossip.permit)
    node.gossip.restore(node.checkpoint, node.now)
    node.gossip.advance(node.now)
    assert stepper.may_step(node.gossip.permit)
    assert not stepper.finish(node.gossip.permit, 0.1).taken
    assert (node.weights == node.checkpoint.weights).all()
