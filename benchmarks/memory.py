"""The peak memory of daemons with a large model, from their start to the export. It needs Linux.

    python -m benchmarks.memory mlp
    python -m benchmarks.memory lm

The first run of `lm` downloads distilgpt2 and needs `pip install torch==2.13.0 onnxscript transformers peft`.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np

import moniqua
from moniqua_cli.processes import Child

TOKENS, WORDS = 64, 50257


def export_language_model(path: Path) -> None:
    """distilgpt2, with LoRA adapters of rank 8 on its attention."""
    import peft
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, inner: torch.nn.Module) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
            return self.inner(input_ids=input_ids, use_cache=False).logits

    base = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    sample, shapes = (torch.zeros(2, TOKENS, dtype=torch.long),), [{0: "batch"}]
    torch.onnx.export(Logits(base).train(), sample, path, dynamo=True, optimize=False, dynamic_shapes=shapes)


def make_job(options: argparse.Namespace, folder: Path) -> None:
    random, settings = np.random.default_rng(0), {"gossip.min_nodes": options.nodes}
    if options.case == "lm":
        if not (model := options.file).exists():
            export_language_model(model)
        text = np.tile(random.integers(WORDS, size=(96, 5)), TOKENS)[
            :, : TOKENS + 1
        ]  # Each row repeats itself.
        x, y = text[:, :-1], text[:, 1:]
        settings |= {"training.train": "*lora*", "training.batch_size": 4, "training.optimizer": "adamw"}
    else:
        model, x = "mlp:4096,4096", random.standard_normal((2016, 784), np.float32)
        y = x[:, :10].argmax(1)
    np.savez(folder / "train.npz", x=x[16:], y=y[16:])
    np.savez(folder / "test.npz", x=x[:16], y=y[:16])
    moniqua.init(folder / "job", model, folder / "train.npz", steps=options.steps, settings=settings)


def peak(child: Child) -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child._process.pid}/status").read_text())[1]) >> 10


def wait_for(child: Child, states: tuple[str, ...]) -> moniqua.NodeStatus:
    while not ((status := child.status()) and status.state in states):
        time.sleep(0.5)
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["mlp", "lm"])
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--file", type=Path, default=Path("distilgpt2-lora.onnx"), help="where `lm` is kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_job(options, folder)
        common = [f"--data={folder / 'train.npz'}", f"--eval-data={folder / 'test.npz'}", "--threads=1"]
        children = [Child(folder / "0", [f"--job={folder / 'job'}", *common])]
        try:
            address = wait_for(children[0], ("joining", "training", "done", "failed")).address
            # The others have only the token, so the first node also serves the job.
            joining = [f"--token-file={folder / 'job/token'}", f"--peers={address}", *common]
            children += [Child(folder / str(index), joining) for index in range(1, options.nodes)]
            for child in children:
                wait_for(child, ("done", "failed"))
            for child in children:
                while child.status().accuracy is None or not list(child.state.glob("checkpoint-*")):
                    time.sleep(0.5)
                before, size = peak(child), len(child.client.export()) >> 20
                print(f"{before} MiB, and {peak(child)} MiB with an export of {size} MiB")
        finally:
            for child in children:
                child.terminate()
                child.wait()


if __name__ == "__main__":
    main()
