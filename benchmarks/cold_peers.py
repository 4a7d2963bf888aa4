"""Cold-start timings of other libraries, from process start to result, in the directory of a job.

Each task runs as `python cold_peers.py FUNCTION [ARGUMENT]`, and imports only what it needs.
"""

import sys

import numpy as np

SERIES_COUNT, STEP_COUNT, STATE_COUNT = 500, 200, 8
BAND_COUNT, LEVEL_COUNT = 210, 50


def compare_with_peers(job, fit_seconds, predict_seconds):
    """Return the table rows for `job`, given the wall times of our `fit` and `predict` commands."""
    from common import measure_command

    def measure_task(task, *arguments):
        return measure_command([sys.executable, __file__, task.__name__, *map(str, arguments)])[0]

    if job.kind == "state-space":
        step_count = len(job.model.history.loss)
        peer_seconds = measure_task(fit_numpyro, step_count)
        rows = [("State-space fit", fit_seconds, f"NumPyro, the same {step_count} steps", peer_seconds)]
    elif job.kind == "stages":
        our_seconds = measure_task(smooth_with_plantppl)
        peers = {"dynamax": smooth_with_dynamax, "hmmlearn": smooth_with_hmmlearn}
        rows = [
            ("Chain of 500 x 200 x 8, once", our_seconds, peer, measure_task(task))
            for peer, task in peers.items()
        ]
    else:
        peer, task = {
            "topics": ("scikit-learn's LDA", run_lda),
            "segmentation": ("A forest of 30 trees", run_random_forest),
        }[job.kind]
        measure_task(task, "fit")
        label = f"{job.kind.capitalize()} predict, {job.size}"
        rows = [(label, predict_seconds, peer, measure_task(task, "predict"))]
    return [[*row, row[3] / row[1]] for row in rows]


def fit_numpyro(step_count):
    import pandas as pd
    from scanned import build_numpyro_step

    table = pd.read_csv("beds.csv", index_col=["series", "time"])
    table = (table - table.mean()) / table.std()
    column_groups = ["brix"], ["stem"], ["irrigation", "temp", "vpd"]
    step = build_numpyro_step(
        [table[names].to_numpy().reshape(-1, 120, len(names)) for names in column_groups]
    )
    for _ in range(int(step_count)):
        step()


def make_log_likelihoods():
    return np.random.default_rng(0).normal(size=(SERIES_COUNT, STEP_COUNT, STATE_COUNT))


def make_transition_matrix():
    matrix = 0.95 * np.eye(STATE_COUNT) + 0.05 * np.eye(STATE_COUNT, k=1)
    return matrix / matrix.sum(1, keepdims=True)


def smooth_with_plantppl():
    import torch

    from plantppl.distributions import StageChain

    chain = StageChain(torch.full((STEP_COUNT, STATE_COUNT - 1), -3.0))
    chain.smoothed(torch.tensor(make_log_likelihoods()).float())


def smooth_with_dynamax():
    import jax
    from dynamax.hidden_markov_model import hmm_smoother

    transition_matrix = make_transition_matrix()

    def smooth_series(log_likelihoods):
        return hmm_smoother(transition_matrix[0], transition_matrix, log_likelihoods).smoothed_probs

    jax.vmap(smooth_series)(make_log_likelihoods()).block_until_ready()


def smooth_with_hmmlearn():
    from hmmlearn.base import BaseHMM

    class PrecomputedLikelihoodHMM(BaseHMM):
        def _compute_log_likelihood(self, log_likelihoods):
            return log_likelihoods

    hmm = PrecomputedLikelihoodHMM(STATE_COUNT, implementation="scaling")
    hmm.transmat_ = make_transition_matrix()
    hmm.startprob_ = hmm.transmat_[0]
    hmm.predict_proba(make_log_likelihoods().reshape(-1, STATE_COUNT), [STEP_COUNT] * SERIES_COUNT)


def run_lda(mode):
    import joblib
    import xarray as xr
    from scipy.sparse import csr_matrix
    from sklearn.decomposition import LatentDirichletAllocation

    def load_word_counts(cube_index):
        spectra = xr.load_dataset(f"{cube_index}.nc").reflectance.values.reshape(-1, BAND_COUNT)
        levels = (LEVEL_COUNT * spectra).clip(0, LEVEL_COUNT - 1)
        words = (levels.astype(int) + LEVEL_COUNT * np.arange(BAND_COUNT)).ravel()
        row_offsets = BAND_COUNT * np.arange(len(levels) + 1)
        return csr_matrix((np.ones(words.size), words, row_offsets), (len(levels), BAND_COUNT * LEVEL_COUNT))

    if mode == "fit":
        model = LatentDirichletAllocation(25, max_iter=3, random_state=0).fit(load_word_counts(1)[::25])
        joblib.dump(model, "lda")
    else:
        model = joblib.load("lda")
        np.save("weights", [model.transform(load_word_counts(index)).mean(0) for index in range(6)])


def run_random_forest(mode):
    import joblib
    import pandas as pd
    from forest import compute_color_features, fit_forest
    from PIL import Image

    file_names = pd.read_csv("frames.csv").image
    images = [np.asarray(Image.open(name), np.float32).transpose(2, 0, 1) / 255 for name in file_names]
    if mode == "fit":
        joblib.dump(fit_forest(images, np.load("true_masks.npy"), 30, threads=-1), "forest")
    else:
        model = joblib.load("forest")
        for name, image in zip(file_names, images, strict=True):
            mask = model.predict(compute_color_features(image)).reshape(image.shape[1:])
            Image.fromarray(mask).save(f"mask-{name}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
