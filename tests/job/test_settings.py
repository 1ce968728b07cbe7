import re
from pathlib import Path

import pytest

from moniqua.errors import MoniquaError
from moniqua.job.settings import Settings, setting_names


def test_every_kind_of_value_survives_toml():
    columns = [{"name": 'a "b"\n\x1b\x7f\\ é😀', "use": "number", "mean": 1e-7}]
    settings = Settings().with_changes(
        [
            "seed=3",
            "training.optimizer=adamw",
            "training.freeze=enc.*,dec.*",
            "training.class_weights=[1, 2.5]",
            "data.classes=0..2",
            "data.normalize={mean = 0.5, std = [0.2]}",
        ]
    )
    settings = settings.updated("data", columns=columns)
    assert settings.data.classes == ["0", "1", "2"] and settings.training.freeze == ["enc.*", "dec.*"]
    assert Settings.from_toml(settings.to_toml()).model_dump() == settings.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nlearning_rat = 1", r"The nearest is training\.learning_rate"),
        ("[gossip]\nbatch_size = 1", r"The nearest is training\.batch_size"),
        ("[trainig]\nsteps = 1", "The nearest is training;"),
        ("training = 3", r"Write \[training\]"),
        ("[gossip]\nbits = 9", r"gossip\.bits cannot be 9: .*'auto'.* 8"),
        ("[training]\nmomentum = nan", r"training\.momentum"),
        ("[data]\nclasses = ['a', 'a']", "named twice"),
        ("[data]\ncolumns = [{name = 'a', use = 'nmber'}]", "use: it should be 'number'"),
        ("format = 2\nnovel = 1", "Upgrade"),
        ("seed = 1\nseed = 0,5", "line 2"),
        ("seed = " + "[" * 5000, "nested too deeply"),
        ("a" + ".a" * 5000 + " = 1", "nested too deeply"),
        ("#" * (5 << 20), "over 4 MiB"),
    ],
    ids=range(13),
)
def test_a_mistake_in_the_file_is_named(text, message):
    with pytest.raises(MoniquaError, match=message):
        Settings.from_toml(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [("steps=5", r"training\.steps"), ("seed", "Write it like"), ("training.steps=many", "cannot be 'many'")],
)
def test_a_mistake_in_a_change_is_named(change, message):
    with pytest.raises(MoniquaError, match=message):
        Settings().with_changes([change])


def test_the_manual_lists_every_setting_with_its_default():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", manual, re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(setting_names())
    documented = Settings().with_changes(f"{name}={default}" for name, default in rows)
    assert documented.model_dump() == Settings().model_dump()
