"""Fitting by variational Bayes and by Pyro's SVI, and saving the result."""

import functools
import pickle
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro.infer import SVI

import plantppl as pp
from plantppl.distributions import RegularizedTopics
from plantppl.infer import checkpoint
from plantppl.models.topics import variational
from plantppl.models.topics.batch import WordReader
from plantppl.models.topics.corpus.cubes import to_cubes
from plantppl.models.topics.corpus.stream import Corpus
from plantppl.models.topics.training import TopicTraining
from plantppl.ops.topic_counts import EXACT_SCHEDULE, compute_sufficient_statistics

QUIET_RUN = SimpleNamespace(device=torch.device("cpu"), seed=0, identity="", checkpoint=None, progress=False)


def create_small_model(**settings):
    return pp.SpectralTopics(3, 12, **settings)


def compute_loss_per_word(model, data):
    batch = model.batch(data)
    return model.elbo.loss(model.pair.model, model.pair.guide, batch) / batch.words.numel()


def compute_weight_distance(first, second, data):
    """Return the mean total variation distance between two models' weights."""
    return float(abs(first.predict(data)["weight"] - second.predict(data)["weight"]).sum("topic").mean() / 2)


@pytest.mark.parametrize("regularization", [0.0, 0.1, 0.6])
@pytest.mark.parametrize(("alpha", "tolerance"), [(1.0, 1e-6), (0.04, 2e-4)])
def test_batch_bound_is_nondecreasing(training_cubes, regularization, alpha, tolerance, monkeypatch):
    """With a small alpha, a pixel has several optima, and a restarted E-step can find a worse one."""
    if alpha == 1:
        monkeypatch.setattr(
            variational,
            "compute_sufficient_statistics",
            functools.partial(compute_sufficient_statistics, schedule=EXACT_SCHEDULE),
        )
    model = pp.SpectralTopics(8, regularization=regularization, alpha=alpha).prepare(training_cubes[1])
    corpus = Corpus(to_cubes(training_cubes[1]), model.vocabulary.bands)
    reader = WordReader(model.vocabulary)
    one_step = TopicTraining(method="batch", steps=1)  # so that no step can be reverted
    histories = [
        variational.maximize_bound(model.pair, corpus, reader, corpus.pixel_count, one_step, QUIET_RUN)
        for _ in range(40)
    ]
    gains = -np.diff([history.loss[0] for history in histories])
    assert gains.min() > -tolerance and gains[:10].min() > 0 and gains.sum() > 0.01


def test_online_and_batch_reach_same_perplexity(training_cubes, held_out_cubes):
    batch, online = (
        pp.evaluate.perplexity(pp.SpectralTopics(8).fit(training_cubes, method=method), held_out_cubes)
        for method in ("batch", "online")
    )
    assert online == pytest.approx(batch, rel=0.05) and batch < 5


@pytest.mark.parametrize("assignments", ["collapsed", "enumerated"])
def test_pyro_elbo_equals_variational_bound(table, assignments):
    model = create_small_model(assignments=assignments).fit(table, tolerance=1e-6)
    assert compute_loss_per_word(model, table) == pytest.approx(model.history.loss[-1], rel=1e-3)


def test_enumerated_and_collapsed_gradients_match(table):
    gradients = []
    for assignments in ("collapsed", "enumerated"):
        model = create_small_model(assignments=assignments).prepare(table)
        loss = model.elbo.differentiable_loss(model.pair.model, model.pair.guide, model.batch(table))
        gradients += torch.autograd.grad(loss, model.pair.log_nu)
    assert gradients[0].abs().max() > 0.01
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_svi_and_variational_bayes_agree_and_warm_start_each_other(table):
    reference = create_small_model().fit(table, tolerance=1e-6)
    model = create_small_model().prepare(table)
    initial_loss = compute_loss_per_word(model, table)
    model.fit(table, method="svi", steps=80, learning_rate=0.1, warm_start=True)
    assert compute_weight_distance(model, reference, table) < 0.01
    reference_loss = reference.history.loss[-1]
    assert abs(compute_loss_per_word(model, table) - reference_loss) < 0.2 * (initial_loss - reference_loss)

    previous_loss = compute_loss_per_word(model, table)
    assert model.fit(table, warm_start=True).history.loss[0] == pytest.approx(previous_loss, rel=1e-3)
    previous_loss = compute_loss_per_word(model, table)
    loss = model.fit(table, method="svi", steps=1, warm_start=True).history.loss
    assert loss[0] / table.size == pytest.approx(previous_loss, rel=1e-4)


def test_two_instances_train_independently_under_plain_svi(table):
    with pyro.get_param_store().scope():
        models = [create_small_model(assignments=mode).prepare(table) for mode in ("collapsed", "enumerated")]
        optimizers = [
            SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.05}), model.elbo) for model in models
        ]
        batch = models[0].batch(table)
        losses = np.array([[svi.step(batch) for svi in optimizers] for _ in range(10)])
    assert (losses[-1] < losses[0]).all() and all(model.fitted for model in models)


def test_saved_and_pickled_models_predict_identically(fitted_model, held_out_cubes, tmp_path):
    fitted_model.save(tmp_path / "model.nc")
    for restored in (pp.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(fitted_model))):
        xr.testing.assert_identical(
            restored.predict(held_out_cubes[2]), fitted_model.predict(held_out_cubes[2])
        )


def build_tempered_likelihood(weights, topics, dependence, length):
    return RegularizedTopics(0.9 * weights + 0.1 / weights.shape[-1], topics, dependence, length)


@pytest.mark.parametrize(
    "parts",
    [
        {"encoder": torch.nn.Linear(3, 3)},
        {"prior": lambda alpha: dist.Dirichlet(alpha + 1)},
        {"likelihood": build_tempered_likelihood},
    ],
    ids=lambda parts: next(iter(parts)),
)
def test_custom_parts_fit_save_and_load(table, parts, tmp_path):
    model = create_small_model(labels="kind", parts=parts).fit(table, steps=10)
    result = model.predict(table)
    assert (result["label"].values[result["class_map"].astype(int)] == table["kind"]).all()
    if "encoder" in parts:
        assert model.pair.encoder.weight.shape == (3, 3)
    else:
        assert model.history.loss[0] != create_small_model().fit(table, method="svi", steps=1).history.loss[0]
    model.save(tmp_path / "model.nc")
    xr.testing.assert_identical(pp.load(tmp_path / "model.nc", parts=parts).predict(table), result)
    with pytest.raises(pp.InputError, match="does not support custom parts"):
        model.fit(table, method="batch")


def test_interrupted_fit_resumes_to_same_result(training_cubes, tmp_path, monkeypatch):
    options = {"method": "online", "batch_size": 1000, "checkpoint": tmp_path / "fit.checkpoint"}
    uninterrupted = create_small_model().fit(training_cubes, **options)
    steps = []
    maximize = variational.run_m_step

    def maximize_or_interrupt(*arguments):
        steps.append(1)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return maximize(*arguments)

    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(variational, "run_m_step", maximize_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        create_small_model().fit(training_cubes, **options)
    assert torch.equal(
        create_small_model().fit(training_cubes, **options).pair.log_nu, uninterrupted.pair.log_nu
    )
    assert len(steps) == len(uninterrupted.history.loss) + 1


def test_fit_is_independent_of_thread_count(training_cubes, fitted_model, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(pp.SpectralTopics().fit(training_cubes).pair.log_nu, fitted_model.pair.log_nu)


def test_supervised_fit_with_custom_prior_has_finite_loss(training_cubes):
    model = pp.SpectralTopics(supervised=True, parts={"prior": pyro.distributions.Dirichlet})
    assert np.isfinite(model.fit(training_cubes, steps=30).history.loss).all()
