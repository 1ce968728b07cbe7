"""Sequences in which a user would otherwise take the wrong model for the right one."""

from testbed.lab import finish, one_model, until


def test_a_state_folder_from_an_earlier_job_is_refused_and_kept(lab):
    lab.make_job("gossip.min_nodes=1", steps=20)
    device = lab.start("device")
    finish([device])
    device.stop()
    before = device.export()
    other = lab.make_job("seed=1", name="other")
    first = lab.start("first", "--job", other)
    first.wait(lambda status: status.provider)  # only a peer's first answer can end a daemon
    device = lab.start("device", "--token-file", other / "token", job=False, peers=[first])
    assert device.process.wait(60) == 1
    assert "has another job" in device.log
    until(lambda: "has another job" in first.log)
    assert device.export() == before


def test_lowering_min_nodes_starts_a_waiting_fleet_and_a_latecomer_with_like_data_changes_nothing(lab):
    lab.make_job("gossip.min_nodes=3", steps=60)
    waiting, second = lab.fleet(2)
    waiting.wait(lambda status: any("2 of 3" in warning for warning in status.warnings))
    waiting.stop()
    settings = lab.job / "job.toml"
    settings.write_text(settings.read_text().replace("min_nodes = 3", "min_nodes = 2"))
    waiting.launch()
    finish([waiting, second])

    late = lab.start("late", peers=[second])
    until(lambda: one_model([waiting, second, late]))  # each new link reopens settling for a moment
    assert late.status().total_steps == 60 and late.export() == second.export()
