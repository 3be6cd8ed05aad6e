from dataclasses import replace
from itertools import takewhile

import numpy as np
import pytest

from fmx.data.datasets import Dataset
from fmx.optimizer.budget import Loss, Reference, images_to_confirm
from fmx.optimizer.pictures import Splits, _Allowance, split_images
from fmx.optimizer.techniques.pruning.strengths import speedup_for
from fmx.runtime.scoring import Scoring
from tests.helpers import sample, swatch


def simulate(rng, images, noise, trained_on=False):
    """Return a calibrated model with its labels, and a noisy copy of its logits."""
    logits = 4 * rng.normal(size=(images, 10))
    reference = Reference(logits, (logits + rng.gumbel(size=logits.shape)).argmax(1), Scoring(), trained_on)
    return reference, logits + noise * rng.normal(size=logits.shape)


def loss_of(rng, images, noise):
    reference, logits = simulate(rng, images, noise)
    return reference.loss(logits)


def test_the_expected_loss_and_the_forecast_match_the_counted_one():
    reference, logits = simulate(np.random.default_rng(0), 400_000, 0.4)
    loss = reference.loss(logits)
    errors = reference.lead_errors(logits)
    assert loss.expected == pytest.approx(loss.drop, rel=0.1)
    assert reference.risk(errors) == pytest.approx(loss.drop, rel=0.3)
    assert reference.risk(errors, margin=1) < reference.risk(errors) / 10


def test_climbing_until_one_fails_keeps_the_mean_loss_within_the_budget():
    rng, noises = np.random.default_rng(0), np.linspace(0.05, 0.8, 16)
    truth = {noise: loss_of(rng, 100_000, noise).drop for noise in noises}

    def climb():
        reached = 0.0
        for noise in noises:
            if loss_of(rng, 450, noise).charge > 0.5:
                break
            reached = truth[noise]
        return reached

    losses = [climb() for _ in range(40)]
    assert max(truth.values()) > 2 and 0.1 < np.mean(losses) <= 0.5 and max(losses) < 1


def two_views(rng, images, blurs):
    """Return labels, and the calibrated logits of models that each see the evidence through a noise of their own."""
    evidence = 4 * rng.normal(size=(images, 5))
    views = [(evidence + blur * rng.normal(size=evidence.shape)) * 16 / (16 + blur**2) for blur in blurs]
    return (evidence + rng.gumbel(size=evidence.shape)).argmax(1), *views


def test_only_a_candidate_that_knows_more_than_the_original_has_a_say():
    rng = np.random.default_rng(0)
    says = [reference.say(noisy) for reference, noisy in (simulate(rng, 450, 1.0) for _ in range(40))]
    assert np.count_nonzero(says) < 6 and max(says) < 0.15
    labels, original, other = two_views(rng, 450, (1.5, 2))
    assert 0.15 < Reference(original, labels, Scoring(), False).say(other) < 0.4
    assert Reference(original, labels, Scoring(), True).say(other) == 0
    assert Reference(original, None, Scoring(), False).say(other) == 0


@pytest.mark.parametrize("blurs", [(0, 2), (0.7, 2), (1.5, 3)])
def test_a_first_stage_with_a_say_passes_fewer_on_and_keeps_the_budget(blurs):
    rng, margins = np.random.default_rng(0), np.linspace(6, 0, 25)

    def staged(original, first, margin):
        return np.where(Scoring().margins(first)[:, None] < margin, original, first)

    def climb(is_heard):
        labels, original, first = two_views(rng, 450, blurs)
        reference = Reference(original, labels, Scoring(), False)
        say, errors = is_heard * reference.say(first), reference.lead_errors(first)

        def passes(margin):
            loss = reference.loss(staged(original, first, margin), say)
            return replace(loss, forecast=reference.risk(errors, margin, say)).charge <= 0.5

        return min(takewhile(passes, margins), default=margins[0])

    labels, *views = two_views(rng, 100_000, blurs)
    right = {margin: 100 * np.mean(staged(*views, margin).argmax(1) == labels) for margin in (np.inf, *margins)}
    heard, unheard = ([climb(is_heard) for _ in range(20)] for is_heard in (True, False))
    losses = [right[np.inf] - right[margin] for margin in heard]
    assert np.mean(losses) < 0.35 and max(losses) < 1
    assert blurs[0] < 1 or np.mean(heard) < 0.85 * np.mean(unheard)


def test_the_labels_reveal_a_loss_that_confidences_hide():
    """The candidate lacks a feature that the original has, but gives too little weight to."""
    rng = np.random.default_rng(0)
    coarse, fine = 3 * rng.normal(size=(400_000, 4)), rng.normal(size=(400_000, 4))
    labels = (coarse + 0.5 * fine + rng.gumbel(size=fine.shape)).argmax(1)
    loss = Reference(coarse + 0.15 * fine, labels, Scoring(), False).loss(coarse)
    assert loss.expected < loss.drop / 3 and loss.charge > loss.drop


def test_a_low_count_lowers_the_estimate_only_beyond_its_standard_error():
    def estimate(drop, drop_error=0.7):
        loss = Loss(images=450, changed=2.5, expected=0.4, expected_error=0.2, drop=drop, drop_error=drop_error)
        return loss.estimate

    assert estimate(-5) == 0 < estimate(-1) < estimate(-0.3) == 0.4 == estimate(0.4) < estimate(0.5)
    assert estimate(0, drop_error=0) > 0.2


@pytest.mark.parametrize("budget", [0.5, 0.1])
def test_a_few_pictures_with_no_losses_prove_nothing(budget):
    rng = np.random.default_rng(0)
    assert loss_of(rng, 61, 0).charge > budget > loss_of(rng, images_to_confirm(budget), 0).charge


def test_the_better_a_model_knows_its_training_pictures_the_less_they_count():
    logits, labels = np.tile([0.0, 5.0], (2000, 1)), np.arange(2000)
    doubts = [Reference(logits, (labels >= wrong).astype(int), Scoring(), True).doubt for wrong in (200, 40, 4)]
    assert 1 < doubts[0] < 1.5 < doubts[1] < 4 < doubts[2]
    assert Reference(logits, np.ones(2000, int), Scoring(), False).doubt == 1


def test_without_labels_every_changed_answer_counts():
    original = np.tile([0.0, 0.001], (1000, 1))
    assert Reference(original, None, Scoring(), False).loss(np.concatenate([original[:990], -original[:10]])).charge > 1


def test_a_class_that_bears_the_loss_is_named():
    targets = np.arange(1000) % 10
    hit = Reference(np.eye(10)[targets], targets, Scoring(), False).hardest_hit_class
    assert hit(np.eye(10)[np.where(np.arange(1000) < 50, (targets + 1) % 10, targets)]) is None
    assert hit(np.eye(10)[np.where(targets == 6, 0, targets)]) == (6, 100)


def test_the_sets_share_no_picture():
    splits = split_images(sample(), None, 10**9, 0.5)
    assert sorted([*splits.calibration.rows, *splits.choice.rows, *splits.confirmation.rows]) == list(range(200))
    assert sorted(splits.for_training.rows) == sorted(splits.calibration.rows)


def test_a_network_twice_as_heavy_as_a_heavy_one_gets_a_quarter_of_the_pictures():
    assert [_Allowance(8e12, 1, 10**6, 4e9).pictures(n * 10**9) for n in (2, 4, 8)] == [4000, 2000, 500]


def test_a_refit_gets_more_pictures_the_more_a_network_is_cut_down():
    splits = Splits(*[sample().select(np.arange(3000) % 200)] * 4, is_held_out=True)
    assert [len(splits.for_refitting(flops)) for flops in (10**10, 10**9, 10**8)] == [512, 2000, 3000]


def test_each_set_gets_its_part_of_a_large_and_mostly_unreadable_folder():
    names = [f"{number}.png" for number in range(6000)]
    for name in names[::20]:
        swatch("red", name)
    splits = split_images(Dataset(names, np.arange(6000), None, ()), None, 10**12, 0.5)
    assert 0 < len(splits.calibration) < len(splits.choice) < len(splits.confirmation)


def test_the_search_brackets_a_sudden_rise_in_loss():
    charges = {}
    for aim in (0, 0.575, 0.45, 0.3):
        speedup = speedup_for(aim, charges)
        charges[speedup] = 0.05 + 2 * max(0, speedup - 3.2)
    assert max(speedup for speedup, each in charges.items() if each < 0.5) > 3 and max(charges) < 4


def test_one_unlucky_picture_does_not_outweigh_a_good_forecast_but_five_do():
    def charge(lost, forecast):
        points, error = 100 * lost / 450, 100 * lost**0.5 / 450
        counted = {"original_top1": 95, "drop": points, "drop_error": error}
        return Loss(
            images=450, changed=points, expected=points, expected_error=error, forecast=forecast, **counted
        ).charge

    assert charge(1, 0.1) < 0.5 < min(charge(1, None), charge(2, 0.45), charge(5, 0.0))
