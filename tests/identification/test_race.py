"""The race's rules, on candidates whose forecasts are the truth plus a known error."""

import logging
from dataclasses import dataclass

import numpy as np
import plants
import pytest

from rollcast import RollcastError
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.identification.candidates import CANDIDATES
from rollcast.identification.lag_candidates import lag_course
from rollcast.identification.lags import LagFit
from rollcast.identification.options import FitSettings
from rollcast.identification.problem import FitProblem
from rollcast.identification.race import Candidate, Entry, Finished, race

pytestmark = pytest.mark.usefixtures("float64")


def problem_of(table=None, **settings):
    table = plants.heater(rows=1500) if table is None else table
    episode = Episode(table[["y"]].to_numpy(), table[["u"]].to_numpy()[:-1])
    return FitProblem(Layout(("y",), ("u",)), [episode], FitSettings.of(settings))


@dataclass(frozen=True, eq=False)
class Erring(Candidate):
    """It errs by `size` everywhere; or, given two, by each in one half of the log."""

    name: str = ""
    size: float | tuple[float, float] = 1.0
    models: tuple[str, ...] = ("auto",)
    why_not: str | None = None
    reserve: bool = False
    yardstick: bool = False
    fit_error: Exception | None = None
    finish_error: Exception | None = None

    def obstacle(self, problem):
        return self.why_not

    def is_reserve(self, problem):
        return self.reserve

    def entries(self, problem):
        if self.fit_error:
            raise self.fit_error
        validation = problem.planned(lag_course).validation
        truth = np.concatenate([validation.windows(f, 0).states[:, 1:] for f in validation.folds])
        starts = np.concatenate([fold.starts for fold in validation.folds])
        sizes = np.where(starts < np.median(starts), *np.broadcast_to(self.size, 2))

        def finish():
            if self.finish_error:
                raise self.finish_error
            return Finished(LagFit(problem, problem.layout, "linear").fitted())

        return [Entry(self.name, truth + sizes[:, None, None], finish, self.yardstick)]


@pytest.mark.parametrize(
    ("size", "winner"),
    [
        (0.8, "complex"),  # better by a fifth all through the log
        ((0.5, 1.3), "simple"),  # better by a twelfth on the whole, but only in one half
        (0.98, "simple"),  # surely better, by too little to matter
        (1.5, "simple"),
    ],
)
def test_a_later_model_wins_only_if_the_logs_can_tell_that_it_is_better(size, winner):
    outcome = race([Erring("simple"), Erring("complex", size)], problem_of())
    assert outcome.winner == winner
    assert list(outcome.errors) == ["simple", "complex"]


def test_an_erratic_model_does_not_win_by_its_own_standard_error():
    erratic, best = Erring("erratic", (0.5, 1.5)), Erring("best", 0.93)
    assert race([erratic, best], problem_of()).winner == "erratic"
    assert race([Erring("steady"), erratic, best], problem_of()).winner == "best"


@pytest.mark.parametrize(("size", "winner"), [(1.0, "erratic"), (0.93, "yardstick")])
def test_a_wide_standard_error_excuses_no_loss_to_the_yardstick(size, winner):
    candidates = [Erring("erratic", (0.5, 1.5)), Erring("yardstick", size, yardstick=True)]
    assert race(candidates, problem_of()).winner == winner


def test_the_standard_error_is_that_of_a_mean_of_independent_blocks():
    """The log error is linear in small differences, so the jackknife has a closed form."""
    validation = problem_of().planned(lag_course).validation
    truth = np.concatenate([validation.windows(f, 0).states[:, 1:] for f in validation.folds])
    in_time = np.argsort(np.concatenate([fold.starts for fold in validation.folds]))
    excess, sizes = 0.01 * np.random.default_rng(0).normal(size=10), np.ones(len(truth))
    for block, extra in zip(np.array_split(in_time, 10), excess, strict=True):
        sizes[block] += extra
    found = validation.standard_error(truth + sizes[:, None, None], truth + 1)
    assert found == pytest.approx(excess.std(ddof=1) / 10**0.5, rel=0.05)


@pytest.mark.parametrize(("size", "is_tried"), [(0.95, True), (0.8, False)])
def test_a_reserve_is_dropped_once_the_yardstick_is_clearly_beaten(size, is_tried):
    candidates = [
        Erring("costly", 0.1, reserve=True),
        Erring("yardstick", yardstick=True),
        Erring("first choice", size),
    ]
    outcome = race(candidates, problem_of())
    assert outcome.winner == ("costly" if is_tried else "first choice")
    assert ("clearly beaten" in outcome.unscored.get("costly", "")) != is_tried


def test_a_candidate_that_fails_or_does_not_apply_is_recorded_and_the_others_go_on(caplog):
    candidates = [
        Erring("singular", 0.1, fit_error=np.linalg.LinAlgError("Singular matrix")),
        Erring("unfinished", 0.1, finish_error=FloatingPointError("overflow")),
        Erring("unsuited", 0.1, why_not="it needs two inputs"),
        Erring("diverged", np.nan),
        Erring("sound"),
    ]
    with caplog.at_level(logging.INFO, "rollcast"):
        outcome = race(candidates, problem_of())
    assert outcome.winner == "sound"
    assert list(outcome.errors) == ["diverged", "sound"]
    assert outcome.unscored == {
        "singular": "failed: LinAlgError: Singular matrix",
        "unfinished": "failed: FloatingPointError: overflow",
        "unsuited": "not tried: it needs two inputs",
    }
    assert all(candidate.name in caplog.text for candidate in candidates)


def test_a_race_that_nothing_finishes_gives_every_reason():
    unsuited = Erring("unsuited", why_not="it needs two inputs")
    with pytest.raises(RollcastError, match=r"two inputs.*ZeroDivisionError"):
        race([unsuited, Erring("broken", fit_error=ZeroDivisionError())], problem_of())
    with pytest.raises(RollcastError, match=r"^log more$"):
        race([unsuited, Erring("short", fit_error=RollcastError("log more"))], problem_of())


def test_a_mistake_in_a_candidates_code_is_not_hidden():
    with pytest.raises(AttributeError):
        race([Erring("mistaken", fit_error=AttributeError()), Erring("sound")], problem_of())


def test_a_name_that_is_added_to_the_list_is_a_setting_and_enters_only_its_candidates(monkeypatch):
    with pytest.raises(RollcastError, match="'mine' is not one of"):
        FitSettings.of({"model": "mine"})
    candidates = [*CANDIDATES, Erring("my model", models=("mine",))]
    monkeypatch.setattr("rollcast.identification.candidates.CANDIDATES", candidates)
    problem = problem_of(model="mine", order=2)
    outcome = race(candidates, problem)
    assert (list(outcome.errors), outcome.unscored) == (["my model"], {})
    assert problem.settings.horizon is None


def test_short_logs_are_refused_a_state_space_model():
    with pytest.raises(RollcastError, match=r"state-space model \(not tried: it needs 40 steps"):
        race(CANDIDATES, problem_of(plants.heater(rows=30), model="state-space"))


def test_a_linear_lag_models_forecasts_are_its_sampled_paths_without_their_noise():
    problem = problem_of(plants.heater(poles=(0.6, 0.85), delay=12, noise=1e-4))
    validation, window = problem.planned(lag_course)
    fit = LagFit(problem, window, "linear")
    folds = [fit.fitted(fold.held) for fold in validation.folds]
    sampled = validation.replays(folds, None, 32, "independent")
    assert max(window.delays) > 0 < window.lags
    assert sampled.paths.shape[2] == validation.horizon
    np.testing.assert_allclose(fit.linear_forecasts(validation), sampled.paths.mean(1), atol=0.01)
