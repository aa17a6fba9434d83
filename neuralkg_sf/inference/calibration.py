"""Maps a triple's ratings to a probability, by logistic regression on true and false examples."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from scipy.sparse import csr_array, hstack
from torch import Tensor

from neuralkg_sf.inference.rates import Ratings

BIN_COUNT = 10
_FEATURE_COUNT = 7
_RELATION_SCALE = 0.5  # Shrinks a relation's own coefficients towards the shared ones.
_LOG_RATE_LIMIT = 30
_CROSS_VALIDATION_FOLDS = 5
# With this many false facts, they replace the corruptions, and the regression uses all features.
SUFFICIENT_NEGATIVE_COUNT = 200
# The negatives' mean log rate keeps at least this part of the corruptions' distance from the
# positives'. False facts from the top of `complete` would otherwise invert the regression.
_MIN_SEPARATION = 0.2
_RelationTerms = Annotated[
    list[float], Field(min_length=_FEATURE_COUNT + 1, max_length=_FEATURE_COUNT + 1)
]


class ReliabilityBin(BaseModel):
    """The examples whose probability is in one tenth of [0, 1].

    Attributes:
        probability: Their mean probability.
        frequency: The fraction of them that is true.
        share: Their fraction of all examples.
    """

    probability: float
    frequency: float
    share: float


class Calibration(BaseModel):
    """The mapping from a triple's scores in both directions to its probability.

    That is the probability that the triple is true, if it is equally likely to be a held-out fact
    or a negative. Negatives are the user's false facts, or else corruptions of the right type.

    Attributes:
        intercept: The regression's constant term.
        slope: The coefficient of the mean log rate.
        coefficients: Those of the other features; empty without enough false facts.
        relation_terms: What each relation adds to the intercept and to every coefficient, by
            name; empty likewise.
        positive_count: The number of held-out facts in the fit; 0 for the default mapping.
        negative_count: The number of the user's false facts.
        negative_share: Their fraction of the negatives' weight. Corruptions have the rest.
        accuracy: The cross-validated accuracy at a probability of 0.5.
        calibration_error: The cross-validated expected calibration error, over ten bins.
        bins: The points of the reliability diagram.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    intercept: float = 3.0
    slope: float = 1.0
    coefficients: list[float] = Field(default=[], max_length=_FEATURE_COUNT - 1)
    relation_terms: dict[str, _RelationTerms] = {}
    positive_count: int = 0
    negative_count: int = 0
    negative_share: float = 0.0
    accuracy: float | None = None
    calibration_error: float | None = None
    bins: list[ReliabilityBin] = []

    def describe(self) -> str:
        """Return one line on the examples that the probabilities are calibrated on."""
        if not self.positive_count:
            return "not calibrated, as the graph has too few facts to hold out"
        negatives = "corruptions of the right type"
        if self.negative_count:
            mixture = f" ({self.negative_share:.0%} of the weight) and {negatives}"
            negatives = f"{self.negative_count:,} false facts" + mixture * (self.negative_share < 1)
        return f"calibrated on {self.positive_count:,} held-out facts against {negatives}"


class Examples(NamedTuple):
    """The ratings of held-out facts, of their corruptions, and of the user's false facts."""

    positives: Ratings
    corruptions: Ratings
    negatives: Ratings


def compute_logits(calibration: Calibration, ratings: Ratings, relations: Sequence[str]) -> Tensor:
    """Return the log-odds of n rated triples, [n], in float64. `relations` names their ids."""
    features, weights = _compute_features(ratings), [calibration.slope, *calibration.coefficients]
    logits = features[:, : len(weights)] @ weights + calibration.intercept
    if calibration.relation_terms:
        ids, index = ratings.triples[:, 1].unique(return_inverse=True)
        zeros = [0.0] * (_FEATURE_COUNT + 1)
        table = [calibration.relation_terms.get(relations[i], zeros) for i in ids.tolist()]
        terms = np.array(table).reshape(-1, len(zeros))[index.numpy()]
        logits += terms[:, 0] + (terms[:, 1:] * features).sum(1)
    return torch.from_numpy(logits)


def fit_calibration(examples: Examples, relations: Sequence[str]) -> Calibration:
    """Fit the regression with equal weight on true and false examples, and cross-validate it."""
    counts = [len(ratings.triples) for ratings in examples]
    negative_share = _choose_negative_share(examples)
    shares = np.repeat([1, 1 - negative_share, negative_share], counts)
    weights = shares * counts[0] / np.repeat(counts, counts)
    is_true = (np.arange(len(weights)) < counts[0])[weights > 0]
    ratings = Ratings.concatenate(list(examples)).select(torch.from_numpy(weights > 0))
    weights, is_detailed = weights[weights > 0], negative_share == 1

    features = _compute_features(ratings)[:, : None if is_detailed else 1]
    center, scale = features.mean(0), features.std(0).clip(min=0.1) if is_detailed else 1.0
    inputs: Any = (features - center) / scale
    ids, index = np.unique(ratings.triples[:, 1].numpy(), return_inverse=True)
    if is_detailed:  # Each relation has its own copy of a constant and of the features.
        values = np.column_stack([np.ones(len(inputs)), _RELATION_SCALE * inputs])
        rows, columns = np.indices(values.shape)
        cells = rows.ravel(), (columns + index[:, None] * values.shape[1]).ravel()
        inputs = hstack([csr_array(inputs), csr_array((values.ravel(), cells))], format="csr")

    probabilities = np.empty(len(weights))
    folds = np.arange(len(weights)) % _CROSS_VALIDATION_FOLDS
    for fold in range(_CROSS_VALIDATION_FOLDS):
        is_fitted = folds != fold
        regression = _fit_regression(inputs[is_fitted], is_true[is_fitted], weights[is_fitted])
        probabilities[~is_fitted] = regression.predict_proba(inputs[~is_fitted])[:, 1]
    bins = bin_probabilities(probabilities, is_true, weights)

    regression = _fit_regression(inputs, is_true, weights)
    coefficients, relation_terms = regression.coef_[0, : len(center)] / scale, {}
    terms = regression.coef_[0, len(center) :].reshape(-1, _FEATURE_COUNT + 1)
    for relation, (offset, *own) in zip(ids, terms, strict=False):
        slopes = _RELATION_SCALE * np.array(own) / scale
        relation_terms[relations[relation]] = [offset - center @ slopes, *slopes]
    return Calibration(
        intercept=regression.intercept_[0] - center @ coefficients,
        slope=coefficients[0],
        coefficients=coefficients[1:].tolist(),
        relation_terms=relation_terms,
        positive_count=counts[0],
        negative_count=counts[2],
        negative_share=negative_share,
        accuracy=np.average((probabilities > 0.5) == is_true, weights=weights),
        calibration_error=compute_calibration_error(bins),
        bins=bins,
    )


def bin_probabilities(
    probabilities: NDArray[Any], is_true: NDArray[Any], weights: NDArray[Any] | None = None
) -> list[ReliabilityBin]:
    """Return the non-empty bins of n `probabilities`, among `BIN_COUNT` of equal width."""
    weights = np.ones(len(is_true)) if weights is None else weights
    index = (probabilities * BIN_COUNT).astype(int).clip(max=BIN_COUNT - 1)
    sums = (np.bincount(index, weights * values) for values in (1, probabilities, is_true))
    return [
        ReliabilityBin(probability=mass / size, frequency=hits / size, share=size / weights.sum())
        for size, mass, hits in zip(*sums, strict=True)
        if size
    ]


def compute_calibration_error(bins: Sequence[ReliabilityBin]) -> float:
    """Return the expected calibration error: the mean distance of frequency from probability."""
    return sum(each.share * abs(each.frequency - each.probability) for each in bins)


def _compute_features(ratings: Ratings) -> NDArray[np.float64]:
    """Return [n, `_FEATURE_COUNT`]. The first column is the mean log rate."""
    tail_rate, head_rate = ratings.log_rates.double().clamp(min=-_LOG_RATE_LIMIT)
    counts = torch.cat([ratings.answer_counts, ratings.fact_counts]).double().log1p()
    difference = tail_rate - head_rate
    mean = (tail_rate + head_rate) / 2
    return torch.stack([mean, difference, difference.abs(), *counts], dim=1).numpy()


def _choose_negative_share(examples: Examples) -> float:
    """Return the fraction of the negative weight that the user's false facts get."""
    if not (count := len(examples.negatives.triples)):
        return 0.0
    positive, corrupted, negative = (_compute_features(each)[:, 0].mean() for each in examples)
    share = min(1.0, count / SUFFICIENT_NEGATIVE_COUNT)
    if negative > corrupted and positive > corrupted:
        share = min(share, (1 - _MIN_SEPARATION) * (positive - corrupted) / (negative - corrupted))
    return float(share)


def _fit_regression(inputs: Any, is_true: NDArray[np.bool_], weights: NDArray[Any]) -> Any:
    from sklearn.linear_model import LogisticRegression  # Its import takes most of a second.

    regression = LogisticRegression(solver="newton-cg", tol=1e-8, max_iter=200)
    return regression.fit(inputs, is_true, sample_weight=weights)
