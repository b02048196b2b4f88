"""The search, on simulated cards. These times are formulas, and say nothing about any real card."""

from statistics import geometric_mean

import pytest

from nvrtc_kernels.jit.target import gpu_target
from nvrtc_kernels.ops.gemm.problem import LinearProblem
from nvrtc_kernels.ops.linear.space import LinearSpace
from nvrtc_kernels.tools.tuning.bands import bands_of
from nvrtc_kernels.tools.tuning.search import search
from tests.support.tuning import bias, family

SPACE = LinearSpace(LinearProblem(5120, 3584, "nvfp4"), gpu_target("h100"))
SMALL, WIDE = bands_of(SPACE, 8)[:3], bands_of(SPACE, 8)[8]


class Card:
    def __init__(self, times, first_times=None):
        """Each gives a choice's time in one of a band's calls. `first_times` are those of the quick timings."""
        self.times, self.first_times, self.screened = times, first_times or times, 0

    def screen(self, trials):
        self.screened += len(trials)
        return [self.of(band, contender, self.first_times) for band, contender in trials]

    def compare(self, band, contenders, turns):
        return [self.of(band, contender, self.times) for contender in contenders]

    @staticmethod
    def of(band, contender, times):
        found = [times(band, index, choice) for index, choice in enumerate(contender)]
        return None if None in found else found


def test_with_wrong_estimates_it_comes_close_to_an_exhaustive_search_in_few_timings():
    """The estimates are off by a random power of each parameter."""
    bands, rule, tuned, screened = [*SMALL, WIDE, bands_of(SPACE, 8)[-2]], [], [], 0
    for seed in range(6):

        def time(band, index, choice, seed=seed):
            return SPACE.estimate(band.name, choice) * bias(choice, seed, 0.7)

        choices, _ = search(bands, card := Card(time))
        screened += card.screened
        assert SPACE.choices_in(SPACE.layer(choices)) == choices
        for band in bands:
            best = min(time(band, 0, choice) for choice in SPACE.candidates(band.name))
            rule.append(time(band, 0, band.rule[-1]) / best)
            tuned.append(time(band, 0, choices.get(band.name, band.rule[-1])) / best)
    assert geometric_mean(tuned) < 1.05 and geometric_mean(rule) > 1.25
    assert all(after <= before for after, before in zip(tuned, rule, strict=True))
    assert screened < 6 * sum(len(SPACE.candidates(band.name)) for band in bands) / 3


@pytest.mark.parametrize(
    ("others", "wins"),
    [((9.0, 9.0), True), ((9.9, 9.9), False), ((5.0, 10.3), False), ((10.3, 5.0), False), ((5.0, None), False)],
    ids=["faster", "within the noise", "loses the last call", "loses the first call", "fails one call"],
)
def test_a_candidate_must_gain_clearly_and_lose_nowhere(others, wins):
    card = Card(lambda band, index, choice: 10.0 if choice in band.rule else others[index])
    assert bool(search([WIDE], card)[0]) == wins


def test_a_lucky_quick_timing_does_not_win():
    card = Card(lambda *_: 10.0, lambda band, index, choice: 10.0 if choice in band.rule else 5.0)
    assert search([*SMALL, WIDE], card)[0] == {}


@pytest.mark.parametrize(("last_band", "changes"), [(10.0, True), (10.5, False), (None, False)])
def test_the_split_of_k_changes_for_all_small_calls_or_for_none(last_band, changes):
    usual, other = SPACE.split(SMALL[0].rule[0]), SPACE.split(family(SPACE)[SMALL[0].name])

    def time(band, index, choice):
        if SPACE.split(choice) == usual:
            return 10.0
        return (last_band if band == SMALL[-1] else 5.0) if SPACE.split(choice) == other else 20.0

    choices, _ = search(SMALL, Card(time))
    assert [SPACE.split(choice) for choice in choices.values()] == [other] * 3 * changes


def test_a_gain_in_one_small_band_keeps_the_rules_kernels_in_the_others():
    usual = SPACE.split(SMALL[0].rule[0])

    def time(band, index, choice):
        return 9.6 if band == SMALL[1] and SPACE.split(choice) == usual and choice not in band.rule else 10.0

    choices, _ = search(SMALL, Card(time))
    assert [choices[band.name] == band.rule[0] for band in SMALL] == [True, False, True]


def test_a_band_whose_largest_call_is_too_large_to_time_is_left_to_the_rule():
    head = LinearSpace(LinearProblem(151936, 1024, "fp8"), gpu_target("a100"))
    assert bands_of(head, 8)[-1].name == "769 to 1024 rows"
    assert [band.name for band in bands_of(SPACE, 8)] == SPACE.bands()
