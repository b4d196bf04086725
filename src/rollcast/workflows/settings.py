"""The settings of the commands that make a controller, and of those that use a saved model."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from rollcast.core.settings import MAX_HORIZON, Noise, Seeded, Settings, meaning_of, one_of, setting
from rollcast.identification.options import AUTO, PHYSICS, AnyModelName, ModelOptions

TRAINED = "a trained controller"
MOST_TRIALS = 1000
Commas = BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)
ControllerName = Annotated[str, one_of("rollcast.synthesis.designers:controller_names")]
Count = Annotated[int, Field(ge=1, le=100_000)]
Size = Annotated[int, Field(ge=1, le=1024)]
Lookahead = Annotated[int, Field(ge=1, le=MAX_HORIZON)]


class ControlSettings(Seeded):
    """`learn` and `train` each have defaults of their own."""

    controller: ControllerName = setting(
        "auto",
        "regulator, predictive or pid, which are designed; rbf, mlp or recurrent, which are "
        "trained; or mpc. auto is a designed one if that does the task",
        "auto for a process loop, a learned reward or a large system, else rbf; "
        "mpc for a discrete action",
    )
    robustness: float = setting(
        1.0,
        "The size of the errors of gain and delay, and of the loads, that a controller must bear",
        "1.0; under learn, 0 for the preset paper or a Gaussian propagation",
        ge=0,
        le=4,
    )
    units: Size = setting(35, "Basis functions, or units in a layer", of=TRAINED)
    memory: Size = setting(16, "Units in the GRU", of="recurrent")
    time_input: bool | None = setting(
        None, "Give the policy the step's number as an input", "if the reward reads it", TRAINED
    )
    updates: Count = setting(
        200, "Adam steps for a trial, at most", "200; 800 for physics", TRAINED
    )
    learning_rate: float = setting(
        0.08, "Adam's largest step size", "0.08; 0.01 for recurrent", TRAINED, gt=0
    )
    particles: int = setting(
        16,
        "Trajectories in each gradient, or systems for each plan",
        "16; 32 for physics; for mpc 5, or 1 with gp or dgcn",
        ge=1,
        le=2048,
    )
    population: int = setting(128, "Plans in an iteration", of="mpc", ge=4, le=10_000)
    iterations: int = setting(3, "Iterations at each step", of="mpc", ge=1, le=100)

    NETWORK: ClassVar[str] = "rbf"

    @property
    def network(self) -> str:
        """The controller's name; for auto, that of the network which it falls back on."""
        return self.NETWORK if self.controller == "auto" else self.controller

    @property
    def trains(self) -> bool:
        """Whether the controller is a network, or may turn out to be."""
        from rollcast.synthesis.designers import is_network  # late: it imports JAX

        return is_network(self.network)


class LearnSettings(ControlSettings, ModelOptions):
    model: AnyModelName = setting(
        AUTO,
        "dgcn, gp, ensemble, point, linear, state-space or physics. "
        "auto follows the system and its data",
        "auto; physics given equations; ensemble for mpc; gp for moments; "
        "dgcn for the other Gaussian propagations",
    )
    preset: Literal["default", "paper"] = setting(
        "default",
        "paper has the DGCN paper's sizes and trials, the authors' optimiser, 800 points, and for "
        "ensemble a pooled 5 × 3 × 500 network",
    )
    propagation: Annotated[str, one_of("rollcast.simulation.registry:PROPAGATIONS")] = setting(
        "sampling",
        "How uncertainty goes from step to step: sampling, particles, moments, ekf or ukf",
    )
    step_time: float = setting(
        1.0,
        "The length of a model step, in the equations' unit of time",
        "the environment's dt or tau, times action_repeat; else 1",
        PHYSICS,
        gt=0,
    )
    mixture: bool = setting(
        True,
        "A Gaussian propagation keeps one Gaussian for each eighth of the starts, not one in all",
        "on; off for the preset paper",
    )
    history: int = setting(0, "Earlier steps that the model and the policy see", ge=0, le=64)
    lookahead: Lookahead | None = setting(
        None,
        "Steps in a search's rollout, or in a plan",
        "the horizon; at most 80 for a learned reward, 30 for mpc",
    )
    first_horizon: int | None = setting(None, "A shorter horizon for the first trials", ge=1)
    first_trials: int = setting(6, "Trials that use first_horizon", ge=1)
    restarts: int = setting(
        3,
        "Policies optimised at once, the best so far first",
        "3; 2 for moments; 4 for physics",
        TRAINED,
        ge=1,
        le=32,
    )

    @property
    def parts(self) -> list[str]:
        return [self.model, self.network, *[TRAINED] * self.trains]


class Evaluating(Settings):
    evaluation_episodes: int | None = setting(
        None,
        "Real episodes after each trial or epoch, for the report only",
        "0, except on built-in tasks",
        ge=0,
        le=10_000,
    )


class Budget(Evaluating):
    trials: int | None = setting(
        None, "Real episodes, each with a new policy", "8", ge=1, le=MOST_TRIALS
    )
    steps: int | None = setting(
        None,
        "Real steps in all, in place of trials; the last trial stops there",
        ge=1,
        le=10_000_000,
    )

    @model_validator(mode="after")
    def _one_budget(self) -> "Budget":
        if self.trials and self.steps:
            raise ValueError("give trials or steps, not both")
        return self


class TrainSettings(ControlSettings):
    NETWORK = "recurrent"

    controller: ControllerName = setting("auto", "", "auto; mpc for a discrete action")
    algorithm: Literal["gradient", "sac"] = setting(
        "gradient", "Backpropagation through the drawn systems, or soft actor-critic (sac)"
    )
    preset: Literal["default", "paper"] = setting(
        "default", "paper is SAC with the SPNN paper's Table 3", of=TRAINED
    )
    noise: Noise = setting("smooth", "smooth is SPNN, and independent is PNN", "the model's")
    penalty: float = setting(
        0.25,
        "What the model's uncertainty costs a step; it suits rewards of about 1",
        of=TRAINED,
        ge=0,
    )
    drift: float = setting(
        1.0,
        "How fast drawn systems part ways outside the data; more is more cautious",
        ge=0,
        le=100,
    )
    epochs: Count = setting(
        16,
        "The epochs of training. Each one's policy is rated, and the best is saved",
        "16; 40 for sac",
        TRAINED,
    )
    updates: Count = setting(50, "Adam steps in an epoch", "50; 500 for sac", TRAINED)
    learning_rate: float = setting(0.005, "", "0.005; 0.001 for sac", TRAINED, gt=0, le=1)
    units: Size = setting(32, "", "32; 64 for sac", TRAINED)
    memory: Size = setting(16, "", "16; 32 for sac", "recurrent")
    particles: Size = setting(20, "", "20; 5 for mpc", "gradient, mpc")
    lookahead: Lookahead = setting(
        20,
        "Steps in a plan; it should outlast the lag",
        "20 and the dead time; for a cost or bands, the horizon, up to 128; at least the preview",
        "mpc",
    )
    batch: Size = setting(16, "Sequences in an update", of="sac")
    lookback: Size = setting(16, "Steps in a sequence", of="sac")
    gather: Count = setting(2000, "New model steps in an epoch", of="sac")
    replay: int = setting(100_000, "Steps kept for replay", of="sac", ge=10_000)
    discount: float = setting(0.99, "The factor on each later reward", of="sac", ge=0, lt=1)
    target_rate: float = setting(0.02, "How fast the target critics follow", of="sac", gt=0, le=1)
    episodes: int = setting(
        1000,
        "Model episodes behind the predictions",
        "1000; 128 for predictive; 40 for mpc",
        ge=20,
        le=10_000,
    )

    @property
    def parts(self) -> list[str]:
        return [self.network, *[self.algorithm, TRAINED] * self.trains]


class DesignSettings(Seeded):
    steps: int = setting(..., "The number of model steps in the run", ge=2, le=MAX_HORIZON)
    chance: float = setting(
        0.95, "The least chance that the run keeps the task's limits", ge=0.5, le=0.995
    )


class Sampled(Seeded):
    noise: Noise | None = setting(None, "smooth or independent", "the model's")


class EvaluateSettings(Sampled):
    horizon: int = setting(10, "Steps in a replay", ge=1, le=1000)
    samples: int = setting(200, "Paths for each replay", ge=2, le=2000)


class PredictSettings(Sampled):
    quantiles: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Commas] = setting(
        (0.05, 0.25, 0.5, 0.75, 0.95),
        "The quantiles to give, as in 0.1,0.9",
        "0.05,0.25,0.5,0.75,0.95",
        min_length=1,
    )
    start: int | None = setting(None, "The data row to start at, from 0", "the last observed", ge=0)
    samples: int = setting(1000, "Paths to sample")


class EnvironmentSettings(Settings):
    num_envs: int = setting(1, "The number of episodes that run side by side", ge=1, le=4096)
    noise: Noise | None = setting(
        None,
        "smooth keeps an episode in one drawn system; independent draws at each step",
        "the model's",
    )
    penalty: float = setting(
        0.0, "What the model's uncertainty costs a step; raise it if a learner exploits it", ge=0
    )
    drift: float = setting(1.0, meaning_of(TrainSettings, "drift"), ge=0, le=100)
