"""FastDeploy's sampling rules in float64, pass by pass, for a row without ties."""

import numpy as np


def apply_min_p(probabilities, min_p):
    return np.where(probabilities >= min_p * probabilities.max(), probabilities, 0)


def apply_top_k(probabilities, top_k):
    if not 0 < top_k < len(probabilities) or np.count_nonzero(probabilities) < top_k:
        return probabilities
    filtered = np.where(probabilities >= np.sort(probabilities)[-top_k], probabilities, 0)
    return filtered / filtered.sum()


def apply_top_p(probabilities, top_p, is_truncated):
    """Applies `top_p` to `probabilities`.

    With `is_truncated`, the result is the inverse CDF of a uniform value in (0, top_p], as in
    `top_p_sampling`.
    """
    mass_above = np.array(
        [probabilities[probabilities > probability].sum() for probability in probabilities]
    )
    if is_truncated:
        return np.clip(top_p - mass_above, 0, probabilities)
    return np.where(mass_above < top_p, probabilities, 0)


def compute_distribution(probabilities, sampling_class, top_k=0, top_p=1.0, min_p=0.0):
    weights = np.float64(probabilities)
    if sampling_class == "triton":
        weights = apply_min_p(apply_top_p(apply_top_k(weights, top_k), top_p, False), min_p)
    else:
        weights = apply_top_k(apply_min_p(weights, min_p), top_k)
        weights = apply_top_p(weights, top_p, sampling_class in ("base", "air"))
    return weights / weights.sum()
