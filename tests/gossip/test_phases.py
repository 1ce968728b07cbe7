"""The table of phases, over every combination of its conditions."""

from itertools import product

from moniqua.gossip.phases import Conditions, Phase, phase_for


def test_no_combination_trains_or_finishes_when_it_must_not():
    reached = set()
    for now in map(Conditions._make, product([False, True], repeat=len(Conditions._fields))):
        sound, phase = not (now.failed or now.copying), phase_for(now)
        assert (phase is Phase.TRAINING) == (sound and now.started and not (now.paused or now.steps_spent))
        assert (phase is Phase.DONE) == (sound and now.steps_spent and now.neighbours_agree and now.sealed)
        assert (phase is Phase.FAILED) == now.failed
        reached.add(phase)
    assert reached == set(Phase) - {Phase.GONE}
