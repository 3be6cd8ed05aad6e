import numpy as np
import pytest

from fmx.data.datasets import Dataset
from fmx.optimizer.budget import charge, hardest_hit_class, images_to_confirm, measure_loss
from fmx.optimizer.techniques.pruning.strengths import speedup_for
from fmx.optimizer.trials import split_images
from tests.helpers import sample, swatch


def simulate(rng, images, noise):
    """Return a calibrated model's logits, a noisy copy of them, and labels."""
    logits = 4 * rng.normal(size=(images, 10))
    return logits, logits + noise * rng.normal(size=logits.shape), (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_a_pruned_models_charge_covers_its_true_drop():
    rng = np.random.default_rng(0)
    truth = measure_loss(*simulate(rng, 1_000_000, 0.3))
    assert [truth.expected, truth.smoothed] == pytest.approx([truth.drop] * 2, rel=0.1)
    charges = np.array([charge(measure_loss(*simulate(rng, 2000, 0.3)), pruned=True) for _ in range(200)])
    assert np.mean(charges >= truth.drop) >= 0.95


def test_the_labels_reveal_a_loss_that_confidences_hide():
    """The candidate lacks a feature that the original has, but gives too little weight to."""
    rng = np.random.default_rng(0)
    coarse, fine = 3 * rng.normal(size=(400_000, 4)), rng.normal(size=(400_000, 4))
    loss = measure_loss(coarse + 0.15 * fine, coarse, (coarse + 0.5 * fine + rng.gumbel(size=fine.shape)).argmax(1))
    assert loss.expected < loss.drop / 3
    assert loss.smoothed == pytest.approx(loss.drop, rel=0.2) and charge(loss, pruned=True) > loss.drop


def test_a_few_pictures_with_no_losses_prove_nothing():
    rng = np.random.default_rng(0)
    assert charge(measure_loss(*simulate(rng, 100, 0)), pruned=True) > 0.5
    assert charge(measure_loss(*simulate(rng, 20, 0)), pruned=False) > 0.5
    assert charge(measure_loss(*simulate(rng, images_to_confirm(0.5), 0)), pruned=True) < 0.5


def test_without_labels_every_changed_answer_counts():
    original = np.tile([0.0, 0.001], (1000, 1))
    candidate = np.concatenate([original[:990], -original[:10]])
    assert charge(measure_loss(original, candidate, None), pruned=False) > 1


def test_a_class_that_bears_the_loss_is_named():
    targets = np.arange(1000) % 10
    original = np.eye(10)[targets]
    assert (
        hardest_hit_class(original, np.eye(10)[np.where(np.arange(1000) < 50, (targets + 1) % 10, targets)], targets)
        is None
    )
    assert hardest_hit_class(original, np.eye(10)[np.where(targets == 6, 0, targets)], targets) == (6, 100)


def test_the_three_sets_share_no_picture():
    splits = split_images(sample(), 10**9)
    assert sorted([*splits.calibration.rows, *splits.choice.rows, *splits.confirmation.rows]) == list(range(200))


def test_each_set_gets_its_part_of_a_large_and_mostly_unreadable_folder():
    names = [f"{number}.png" for number in range(6000)]
    for name in names[::20]:
        swatch("red", name)
    pictures = Dataset(names, np.arange(6000), None, ())
    splits = split_images(pictures, 10**12)
    assert 0 < len(splits.calibration) < len(splits.choice) < len(splits.confirmation)


def test_the_search_brackets_a_sudden_rise_in_loss():
    charges = {}
    for aim in (0, 0.575, 0.45, 0.3):
        speedup = speedup_for(aim, charges)
        charges[speedup] = 0.05 + 2 * max(0, speedup - 3.2)
    assert max(speedup for speedup, each in charges.items() if each < 0.5) > 3 and max(charges) < 4
