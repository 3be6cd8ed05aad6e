"""Tuning a cut-down network towards its teacher."""

import numpy as np
import pytest
import torch
from torch import nn

from fmx.training import tuning
from fmx.training.soap import Soap

NO_MAPS = (0, 1, 1), (0, 1, 1)


@pytest.mark.parametrize(("kernel", "widest"), [(1, 512), (3, 512), (3, 8)])
def test_soap_fits_correlated_channels_far_better_than_adam(kernel, widest, monkeypatch):
    monkeypatch.setattr("fmx.training.soap._WIDEST", widest)
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(8, 8))[0] * torch.logspace(0, -2, 8)
    x = torch.einsum("oi,nihw->nohw", mixing, torch.randn(1200, 8, 3, 3))
    wanted = nn.Conv2d(8, 12, kernel)(x).detach()

    def miss(kind):
        torch.manual_seed(1)
        layer = nn.Conv2d(8, 12, kernel).to(memory_format=torch.channels_last)
        optimizer = kind(layer.parameters(), 0.02)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
        for inputs, outputs in zip(x.split(4), wanted.split(4), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(layer(inputs), outputs).backward()
            optimizer.step(), schedule.step()
        return nn.functional.mse_loss(layer(x), wanted).item()

    assert miss(Soap) < miss(torch.optim.Adam) / 3


def lessons_seen(monkeypatch, teaching_seconds, batches=6):
    """Return the batches that the network met in each round, when a step takes a second."""
    now, rounds = [0.0], []

    def step(_, inputs):
        now[0] += 1
        rounds[-1].append(int(inputs[0][0, 0, 0, 0]))

    monkeypatch.setattr(tuning.time, "monotonic", lambda: now[0])
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    network.register_forward_pre_hook(step)
    learner = tuning._Reviser(network, NO_MAPS, torch.device("cpu"), multi_label=False)
    for number in range(batches):
        now[0] += teaching_seconds
        rounds.append([])
        learner.learn(np.full((2, 1, 2, 2), number, np.float32), None, np.eye(2, 3, dtype=np.float32), 1.0)
    return rounds


def test_earlier_batches_are_revised_for_as_long_as_the_teacher_took(monkeypatch):
    assert list(map(len, lessons_seen(monkeypatch, teaching_seconds=0.5))) == [1] * 6
    rounds = lessons_seen(monkeypatch, teaching_seconds=3.5)
    assert list(map(len, rounds)) == [1, 2, 3, 4, 4, 4]
    assert all(first == number > max(revised, default=-1) for number, (first, *revised) in enumerate(rounds))


def test_only_the_latest_batches_are_kept_for_revising(monkeypatch):
    monkeypatch.setattr(tuning, "_REMEMBERED_BYTES", 100)  # two batches
    rounds = lessons_seen(monkeypatch, teaching_seconds=9, batches=20)
    assert {first - each for first, *revised in rounds for each in revised} == {1, 2}


def test_a_teachers_map_is_kept_at_the_size_of_the_networks():
    learner = tuning._Reviser(nn.Linear(1, 1), ((5, 1, 2), (2, 2, 4)), torch.device("cpu"), multi_label=False)
    taught = np.concatenate([[7, 8, 9], np.arange(16)], dtype=np.float32)[None]
    assert learner._pooled(taught).tolist() == [[7, 8, 9, 2.5, 4.5, 10.5, 12.5]]
