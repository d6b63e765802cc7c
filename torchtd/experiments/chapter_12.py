"""Sutton & Barto (2018), chapter 12. A model read the published values off the figures."""

from pathlib import Path

import pandas as pd

import torchtd as td
from torchtd.experiments import Tables
from torchtd.experiments.book import beside, minima
from torchtd.experiments.long_walk import ALPHAS, early_error
from torchtd.experiments.mountain_car import alphas, early_scores

LAMBDAS = td.Sweep([0.0, 0.4, 0.8, 0.9, 0.95, 0.975, 0.99, 1.0])


def by_lambda(errors: list[float], at: list[float]) -> dict[float, tuple[float, float]]:
    return dict(zip(LAMBDAS.values, zip(errors, at, strict=True), strict=True))


def figure_12_3(folder: Path, progress: bool | None) -> Tables:
    errors = [0.346, 0.276, 0.262, 0.285, 0.324, 0.368, 0.422, 0.491]
    published = by_lambda(errors, at=[0.82, 0.74, 0.37, 0.24, 0.15, 0.09, 0.055, 0.02])
    rule = td.LambdaReturn(ALPHAS, lam=LAMBDAS)
    return early_error(folder, progress, "Figure 12.3: the off-line λ-return on the 19-state walk", rule, published)


def figure_12_6(folder: Path, progress: bool | None) -> Tables:
    errors = [0.346, 0.277, 0.265, 0.292, 0.333, 0.378, 0.433, 0.50]
    published = by_lambda(errors, at=[0.82, 0.68, 0.30, 0.19, 0.12, 0.075, 0.04, 0.01])
    rule = td.TD(ALPHAS, lam=LAMBDAS)
    return early_error(folder, progress, "Figure 12.6: TD(λ) on the 19-state walk", rule, published)


def figure_12_8(folder: Path, progress: bool | None) -> Tables:
    errors = [0.346, 0.276, 0.259, 0.279, 0.315, 0.360, 0.414, 0.49]
    published = by_lambda(errors, at=[0.82, 0.74, 0.40, 0.27, 0.17, 0.11, 0.06, 0.02])
    rule = td.TD(ALPHAS, lam=LAMBDAS, trace="true-online")
    return early_error(folder, progress, "Figure 12.8: true online TD(λ) on the 19-state walk", rule, published)


def figure_12_10(folder: Path, progress: bool | None) -> Tables:
    published = {0: (229, 1.5), 0.68: (204, 1.3), 0.84: (192, 1.3), 0.92: (180, 1.15)}
    published |= {0.96: (178, 1.15), 0.98: (184, 1.3), 0.99: (194, 0.87)}
    rules = {
        lam: td.Sarsa(alphas(0.3, 1.7 if lam < 0.98 else 1.5, 0.2), lam=lam, trace="replacing") for lam in published
    }
    title = "Figure 12.10: replacing Sarsa(λ) on the mountain car"
    lines = early_scores(folder, progress, title, rules, label="λ = {}", ylim=(170, 300))
    return {"minima": minima("lam", lines, published, "8 * alpha")}


def figure_12_11(folder: Path, progress: bool | None) -> Tables:
    published = {  # at 8α = 0.2, 0.4, ..., as far as each line is on the scale
        "true-online": [-292, -231, -209, -199, -196, -189, -189, -193, -202, -343],
        "replacing": [-421, -303, -251, -227, -218, -205, -206, -208, -214, -221],
        "clearing": [-510, -359, -303, -275, -258, -243, -233, -237, -240, -292],
        "accumulating": [-316, -249],
    }
    rules = {
        trace: td.Sarsa(alphas(0.2, 0.6 if trace == "accumulating" else 2, 0.2), lam=0.9, trace=trace)
        for trace in published
    }
    title = "Figure 12.11: Sarsa(0.9)'s traces on the mountain car"
    lines = early_scores(folder, progress, title, rules, metric="return", episodes=20, ylim=(-650, -150))
    return {
        trace: pd.DataFrame(
            {"8 * alpha": runs.alpha.item()} | beside(runs, reward)
            for runs, reward in zip(lines[trace], rewards, strict=False)
        )
        for trace, rewards in published.items()
    }
