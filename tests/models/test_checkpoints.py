import os
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from fmx.core.card import Card, Source
from fmx.core.errors import FmxError
from fmx.models.architectures import ModelSpec, load_model
from fmx.models.checkpoints import read_checkpoint, write_checkpoint
from fmx.models.weights import load_strictly

WEIGHTS = {"weight": torch.tensor([[0.5, -2.0]]), "bias": torch.tensor([0.25])}


def prefixed(prefix):
    return {prefix + key: value for key, value in WEIGHTS.items()}


def save_as_on_a_gpu(path):
    torch.save(WEIGHTS, "cpu.pth")
    with zipfile.ZipFile("cpu.pth") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            assert not name.endswith("data.pkl") or b"X\x03\x00\x00\x00cpu" in content
            target.writestr(name, content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))


SAVERS = {
    "plain": lambda path: torch.save(WEIGHTS, path),
    "legacy": lambda path: torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False),
    "nested": lambda path: torch.save({"epoch": 3, "state_dict": prefixed("model.")}, path),
    "under model": lambda path: torch.save({"model": prefixed("module._orig_mod."), "loss": 0.1}, path),
    "half": lambda path: torch.save({key: value.half() for key, value in WEIGHTS.items()}, path),
    "safetensors": lambda path: safetensors.torch.save_file(prefixed("module."), path),
    "gpu": save_as_on_a_gpu,
}


@pytest.mark.parametrize("way", SAVERS)
def test_every_way_of_saving_gives_the_same_logits(way):
    SAVERS[way]("saved.bin")
    layer = nn.Linear(2, 1)
    load_strictly(layer, read_checkpoint("saved.bin").weights)
    assert layer(torch.ones(2)).item() == -1.25


def test_a_prefix_stays_when_the_module_has_it():
    wrapper = nn.ModuleDict({"model": nn.Linear(2, 1)})
    load_strictly(wrapper, prefixed("module.model."))
    assert wrapper["model"].bias.item() == 0.25


def test_a_mismatch_names_the_keys():
    with pytest.raises(FmxError, match=r"missing keys: 'bias'.*unexpected keys: 'extra'.*weight is \(1, 2\)"):
        load_strictly(nn.Linear(3, 1), {"weight": WEIGHTS["weight"], "extra": torch.zeros(1)})


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("content", [nn.Linear(2, 1), {"state_dict": WEIGHTS, "extra": Trap()}])
def test_pickled_objects_load_only_on_request(content):
    torch.save(content, "whole.pth")
    with pytest.raises(FmxError, match=r"state_dict\(\).*--trust-pickle"):
        read_checkpoint("whole.pth")
    assert not Path("unpickled").exists()
    assert set(read_checkpoint("whole.pth", trust_pickle=True).weights) == {"weight", "bias"}


def test_a_checkpoint_cannot_choose_code_to_run():
    Path("evil.py").write_text("import os; os.mkdir('ran')")
    write_checkpoint("card.pth", WEIGHTS, Card(source=Source(architecture="evil.py:f")))
    with pytest.raises(FmxError, match="--arch"):
        load_model("card.pth", ModelSpec())
    assert not Path("ran").exists()


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04 cut short", b"\x10\0\0\0\0\0\0\0{cut"])
def test_a_damaged_file_is_named(content):
    Path("bad.pth").write_bytes(content)
    with pytest.raises(FmxError, match=r"bad\.pth is not a"):
        read_checkpoint("bad.pth")
