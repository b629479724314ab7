"""Estimate the share of findings that the gates lost, from a small sample of what they dropped."""

import zlib

import numpy as np
import pyarrow as pa

from sdoh_ray.cascade import Tally

SHARE = 0.03  # of the sentences that reach the labeller, so it adds less than that to a run
_WIDEST = 0.1  # an interval wider than this says nothing useful


def sample(sentences: pa.Table, margins: np.ndarray, tally: Tally) -> np.ndarray:
    """How many dropped sentences each sampled one stands for; zero for all the others.

    Half the draws favour sentences near the threshold. The rest are even, so that any sentence can be drawn.
    """
    weights = np.zeros(len(margins))
    dropped = np.flatnonzero(margins < 0)
    if len(dropped):
        nearness = np.exp(2 * (margins[dropped] - margins[dropped].max()))
        draws = SHARE * max(len(margins) - len(dropped), 0.01 * len(margins))
        chances = np.minimum(1, draws * (nearness / nearness.sum() + 1 / len(dropped)) / 2)
        random = np.random.default_rng(zlib.crc32(sentences["end"].to_numpy().tobytes() + margins.round(1).tobytes()))
        weights[dropped] = (random.random(len(dropped)) < chances) / chances
        tally.add({"audit.dropped": len(dropped), "audit.sampled": np.count_nonzero(weights)})
    return weights


def count(weights: np.ndarray, findings: np.ndarray, tally: Tally) -> None:
    """Add up the sample's findings, given per sentence, as Horvitz and Thompson's estimator does."""
    lost = weights * findings
    tally.add({"audit.found": findings.sum(), "audit.lost": lost.sum(), "audit.variance": (lost**2).sum()})


def estimate(tally: Tally, budget: float) -> dict:
    """The share lost with its 95% interval, and a verdict on the budget.

    The interval is the gamma interval for a weighted count (Tiwari et al. 2006), which stays honest
    when the sample holds few findings or none.
    """
    sampled, lost, variance = (tally[f"audit.{name}"] for name in ("sampled", "lost", "variance"))
    audit = {"budget": budget, "sampled": int(sampled), "found": int(tally["audit.found"])}
    if sampled < 20:
        return audit | {"verdict": "too small to tell", "lost": None, "low": None, "high": None}
    from scipy.special import gammaincinv

    def share(count: float) -> float:
        return round(count / max(count + tally["findings"], 1e-9), 5)

    weight = tally["audit.dropped"] / sampled
    low = gammaincinv(lost**2 / variance, 0.025) * variance / lost if lost else 0.0
    mean, spread = lost + weight, variance + weight**2
    low, high = share(low), share(gammaincinv(mean**2 / spread, 0.975) * spread / mean)
    verdict = "exceeded" if low > budget else "too small to tell" if high - low > _WIDEST else "not exceeded"
    return audit | {"verdict": verdict, "lost": share(lost), "low": low, "high": high}
