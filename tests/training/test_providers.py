"""The start-up check, against stand-ins that run on the CPU. webgpu.py runs a real second provider."""

import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

from moniqua._util.arrays import Batch
from moniqua.errors import MoniquaError
from moniqua.training import providers, selection
from moniqua.training.builtin import build
from moniqua.training.runtime import CPU, Provider
from moniqua.training.settings import TrainingSettings
from moniqua.training.step import Step
from moniqua.training.trainer import Trainer


def offer(monkeypatch, built_in=(), **plugins):
    devices = [
        SimpleNamespace(
            ep_name=f"{name}ExecutionProvider",
            ep_metadata={"library_path": "plugin.so"},
            device=SimpleNamespace(type=getattr(ort.OrtHardwareDeviceType, kind)),
        )
        for name, kinds in plugins.items()
        for kind in kinds
    ]
    names = [f"{name}ExecutionProvider" for name in ("Azure", "CPU", *built_in, *plugins)]
    monkeypatch.setattr(ort, "get_available_providers", lambda: names)
    monkeypatch.setattr(ort, "get_ep_devices", lambda: devices)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    return devices


def names(wanted):
    return [providers.short_name(provider.name) for provider in providers.candidates(wanted)[0]]


def test_auto_takes_gpus_and_no_software_adapter(monkeypatch):
    devices = offer(monkeypatch, ["Tensorrt", "Dml", "CUDA"], WebGpu=["CPU"], Other=["CPU", "GPU", "GPU"])
    assert names("auto") == ["cuda", "dml", "other"]
    assert providers.candidates("other")[0][0].device is devices[2]
    assert (names("WebGpuExecutionProvider"), names("DirectML"), names("cpu")) == (["webgpu"], ["dml"], [])


@pytest.mark.parametrize(("wanted", "fix"), [("cuda", "onnxruntime-gpu"), ("azure", "auto, cpu")])
def test_a_missing_provider_is_an_error_at_once(monkeypatch, wanted, fix):
    offer(monkeypatch)
    with pytest.raises(MoniquaError, match=fix):
        Trainer(build("mlp", (4,), 3, 0), TrainingSettings(), seed=0, provider=wanted)


def test_a_broken_plugin_is_reported(monkeypatch, tmp_path):
    (tmp_path / "onnxruntime_ep_broken.py").write_text("def get_library_path(): return 'absent.so'")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (problem,) = providers._register_plugins.__wrapped__()
    assert "onnxruntime_ep_broken did not load" in problem


@pytest.fixture
def pretend(monkeypatch, draw_batch):
    """Starts a trainer on a "GPU" that is the CPU, with its last bias's gradient multiplied by `fault`."""

    def start(wanted, fault=1, slowdown=0.5, plugin=False, bad_start=False):
        gpu = Provider("PretendExecutionProvider", device=plugin or None)

        class PretendStep(Step):
            def __init__(self, graph, layout, provider, threads):
                super().__init__(graph, layout, CPU, threads)
                self.provider = provider

            def bind(self, weights, out):
                super().bind(weights, out)
                self.out = out

            def run(self, *arguments):
                loss = super().run(*arguments)
                self.out[-3:] *= fault if self.provider is gpu else 1
                return loss

        times = iter([slowdown, 1.0])
        monkeypatch.setattr("moniqua.training.trainer.candidates", lambda _: ([gpu], []))
        monkeypatch.setattr(selection, "Step", PretendStep)
        monkeypatch.setattr(selection, "_seconds", lambda _: next(times))
        monkeypatch.setattr(selection.Selection, "_transfer_seconds", lambda *_: 0.1)
        trainer = Trainer(build("mlp", (4,), 3, 0), TrainingSettings(), seed=0, provider=wanted, threads=1)
        if bad_start:
            assert np.isnan(trainer.gradient(Batch({"x": np.full((8, 4), np.inf, "f")}, np.zeros(8, int))))
        assert np.isfinite(trainer.gradient(draw_batch((8, 4))))
        return trainer

    return start


def test_a_gpu_that_agrees_is_used(pretend):
    trainer = pretend("auto")
    assert (trainer.provider, trainer.warnings, trainer.transfer_share) == (
        "PretendExecutionProvider",
        [],
        0.2,
    )


def test_a_bad_first_batch_is_not_held_against_the_gpu(pretend):
    assert pretend("pretend", bad_start=True).provider == "PretendExecutionProvider"


@pytest.mark.parametrize("fault", [1.1, 0, np.nan])
def test_a_gpu_that_is_wrong_in_one_tensor_is_not_used(pretend, fault):
    trainer = pretend("auto", fault)
    assert (trainer.provider, trainer.transfer_share) == (CPU.name, None)
    assert "`head.bias` is off" in trainer.warnings[0]
    with pytest.raises(MoniquaError, match="pretend failed its start-up check"):
        pretend("pretend", fault)


def test_auto_leaves_a_slow_plugin_and_warns_of_a_slow_gpu(pretend):
    assert pretend("auto", slowdown=3, plugin=True).provider == CPU.name
    trainer = pretend("auto", slowdown=3)
    assert trainer.provider != CPU.name
    assert "3.0 times" in trainer.warnings[0]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_the_runtime_drops_is_not_reported_as_in_use(monkeypatch, draw_batch):
    absent = Provider("SNPEExecutionProvider")
    monkeypatch.setattr("moniqua.training.trainer.candidates", lambda _: ([absent], []))
    trainer = Trainer(build("mlp", (4,), 3, 0), TrainingSettings(), seed=0)
    trainer.gradient(draw_batch((8, 4)))
    assert trainer.provider == CPU.name
    assert "snpe failed" in trainer.warnings[0]


def test_fast_convolutions_that_fail_give_way_to_portable_ones(monkeypatch, draw_batch):
    def with_unknown_kernel(forms):
        graph = portable(type(forms)())
        if forms.nchwc_block:
            graph.model.graph.node[-1].domain = "com.microsoft.nchwc"
        return graph

    def choose(self, *arguments):
        nonlocal portable
        portable, self._graph = self._graph, with_unknown_kernel
        return original(self, *arguments)

    portable, original = None, selection.Selection.choose
    monkeypatch.setattr(selection, "nchwc_block", lambda: 8)
    monkeypatch.setattr(selection.Selection, "choose", choose)
    trainer = Trainer(build("cnn", (8, 8), 3, 0), TrainingSettings(), seed=0, provider="cpu")
    assert np.isfinite(trainer.gradient(draw_batch((8, 8, 8))))
    assert "fast form failed" in trainer.warnings[0]
