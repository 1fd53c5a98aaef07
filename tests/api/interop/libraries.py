"""SciPy and scikit-learn on arrays split by rows. As a script, it prints what each call gave.

SciPy reads `SCIPY_ARRAY_API` when it is imported, so this needs a process of its own.
"""

import json
import traceback

import numpy as np
import sklearn
from helpers import assert_same, split
from scipy import cluster, differentiate, fft, integrate, ndimage, signal, special, stats
from scipy.spatial.transform import Rotation
from sklearn import metrics, model_selection, preprocessing
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, RidgeCV
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

import gradmesh as gm


def searched(x, y, labels):
    model = make_pipeline(preprocessing.StandardScaler(), RidgeClassifier(solver="svd"))
    search = model_selection.GridSearchCV(model, {"ridgeclassifier__alpha": [1, 99]}, cv=2)
    return search.fit(x, labels).predict(x)


# These results must be split as the rows are.
BY_ROW = {
    "softmax": lambda x, y, labels: special.softmax(x, axis=0),
    "zscore": lambda x, y, labels: stats.zscore(x),
    "rankdata": lambda x, y, labels: stats.rankdata(x, axis=0),
    "rfft": lambda x, y, labels: fft.rfft(x, axis=0),
    "fftconvolve": lambda x, y, labels: signal.fftconvolve(x, x[:3]),
    "hilbert": lambda x, y, labels: signal.hilbert(y),
    "whiten": lambda x, y, labels: cluster.vq.whiten(x),
    "cumulative_trapezoid": lambda x, y, labels: integrate.cumulative_trapezoid(x, axis=0),
    "Rotation": lambda x, y, labels: Rotation.from_rotvec(x[:, :3]).as_matrix(),
    "PCA": lambda x, y, labels: PCA(3, svd_solver="full").fit(x).transform(x),
    "Ridge": lambda x, y, labels: Ridge(solver="svd").fit(x, y).predict(x),
    "RidgeCV": lambda x, y, labels: RidgeCV().fit(x, y).predict(x),
    "LogisticRegression": lambda x, y, labels: LogisticRegression().fit(x, labels).predict_proba(x),
    "LDA": lambda x, y, labels: LinearDiscriminantAnalysis().fit(x, labels).predict_proba(x),
    "GaussianNB": lambda x, y, labels: GaussianNB().fit(x, labels).predict_proba(x),
    "MinMaxScaler": lambda x, y, labels: preprocessing.MinMaxScaler().fit_transform(x),
    "rbf_kernel": lambda x, y, labels: metrics.pairwise.rbf_kernel(x),
    "GridSearchCV": searched,
}
CALLS = BY_ROW | {
    "oaconvolve": lambda x, y, labels: signal.oaconvolve(y, y[:3]),
    "GaussianMixture": lambda x, y, labels: (
        GaussianMixture(reg_covar=0.5, init_params="random", random_state=0).fit(x).covariances_
    ),
    "logsumexp": lambda x, y, labels: special.logsumexp(x, axis=0),
    "gammaln": lambda x, y, labels: special.gammaln(x),
    "describe": lambda x, y, labels: stats.describe(x)[1:],
    "ttest_ind": lambda x, y, labels: tuple(stats.ttest_ind(x, x * x)),
    "pearsonr": lambda x, y, labels: tuple(stats.pearsonr(x[:, 4], y)),
    "quantile": lambda x, y, labels: stats.quantile(x, 0.3, axis=0),
    "tanhsinh": lambda x, y, labels: integrate.tanhsinh(lambda t: t * t, 0, y).integral,
    "derivative": lambda x, y, labels: differentiate.derivative(lambda t: t**3, y).df,
    "gaussian_filter": lambda x, y, labels: ndimage.gaussian_filter(x, 1),
    "confusion_matrix": lambda x, y, labels: metrics.confusion_matrix(labels, labels[::-1]),
    "roc_curve": lambda x, y, labels: metrics.roc_curve(labels > 0, x[:, 3]),
    "train_test_split": lambda x, y, labels: model_selection.train_test_split(x, y, random_state=0),
}


def check(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 5))
    y = x @ np.arange(5) + rng.normal(size=40)
    arrays = x, y, np.digitize(y, [0, 4])
    results = CALLS[name](*(split(array, 3) for array in arrays))
    assert_same(results, CALLS[name](*arrays), 1e-7)
    assert all(isinstance(result, gm.Array) for result in gm.tree.leaves(results))
    assert name not in BY_ROW or results.layout == split(x, 3).layout


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    outcomes = dict.fromkeys(CALLS, "same")
    for name in CALLS:
        try:
            check(name)
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
