"""Each sample counts alike, whatever its device's speed or data size."""

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.mixing.strategy import MAX_SCALE
from moniqua.gossip.mixing.weighting import Weighting


@pytest.mark.parametrize(
    ("others_a_step", "data_share", "scale"),
    [(3, 0.25, 1), (9, 0.25, 2.5), (1, 0.25, 0.5), (3, 0.5, 2), (0, 1, 1), (50, 0.5, MAX_SCALE)],
)
def test_the_scale_is_data_share_over_step_share(others_a_step, data_share, scale):
    weighting, scales = Weighting(), []
    for step in range(1000):
        weighting.count_step(others_a_step * step, data_share)
        scales.append(weighting.scale)
    assert scales[0] == pytest.approx(1, abs=0.05) and scales[-1] == pytest.approx(scale, rel=0.01)


@pytest.mark.parametrize(("samples", "step"), [(100, 0.3), (300, 0.1)], ids=["slow device", "more data"])
def test_the_fleet_ends_at_the_optimum_of_all_samples(samples, step):
    net = Network(total=700)
    net.first[:], net.noise = net.optimum, 0
    odd, *others = [net.add("odd", samples=samples, step=step), net.add("a", "odd"), net.add("b", "odd")]
    for node in (odd, *others):
        node.start()
    net.finish()
    optima = np.array([node.optimum for node in (odd, *others)])
    shares = np.linalg.lstsq(optima.T, odd.weights, rcond=None)[0]
    assert shares[0] == pytest.approx(samples / (samples + 200), abs=0.07)
