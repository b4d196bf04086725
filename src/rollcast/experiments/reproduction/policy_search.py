"""The cells of the policy-search paper's Figures 2 and 5."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from rollcast.experiments.reproduction.optimum import optimum
from rollcast.experiments.sweeps.cell import Cell, Tables
from rollcast.experiments.sweeps.jobs import learning
from rollcast.experiments.tables.published import OPTIMUM, SEARCH_TASKS
from rollcast.tasks.loading import load_task

# S is trajectory sampling, and PF the particle method.
_E_PNN = {"model": "ensemble", "pooled": True}
METHODS: dict[str, dict[str, Any]] = {
    "S + DGCN": {"model": "dgcn"},
    "S + E-PNN": _E_PNN,
    "S + GP": {"model": "gp"},
    "PF + DGCN": {"model": "dgcn", "propagation": "particles"},
    "PF + E-PNN": _E_PNN | {"propagation": "particles"},
    "PILCO": {"model": "gp", "propagation": "moments"},
    "PILCO, mixture": {"model": "gp", "propagation": "moments", "mixture": True},
    "S + DGCN, smooth": {"model": "dgcn", "noise": "smooth"},
}
EVERY_METHOD = ("pendulum", "double-pendulum")  # on the standard budget
WIDE_STARTS = ("pendulum",)
ELSEWHERE = ("S + DGCN", "S + E-PNN")


def cells(budget: str, first: int) -> list[Cell]:
    tasks, seeds, sizes, effort = list(SEARCH_TASKS), 3, dict[str, Any](trials=6), 1.0
    if budget == "quick":
        tasks, seeds, sizes, effort = tasks[:1], 1, {"trials": 2, "updates": 25, "restarts": 1}, 0.1
    elif budget == "paper":
        seeds, sizes, effort = 20, {"preset": "paper"}, 5.0
    runs = [
        Cell(searching, task, METHODS[method] | sizes, seed, method)
        for seed, task, method in product(range(first, first + seeds), tasks, METHODS)
        if (budget != "standard" or task in EVERY_METHOD or method in ELSEWHERE)
        and (task in WIDE_STARTS or not METHODS[method].get("mixture"))
    ]
    return [Cell(optimum, task, {"effort": effort}, first, OPTIMUM) for task in tasks] + runs


def searching(cell: Cell, scratch: Path) -> Tables:
    """Returns become rewards a step, as in the paper."""
    of_the_paper = replace(cell, settings={"mixture": False, **cell.settings})
    rows, task = learning(of_the_paper, scratch)["results"], load_task(str(cell.task))
    columns = {"evaluation_return": "mean_reward", "evaluation_median": "reward"}
    columns |= {"evaluation_q1": "reward_q1", "evaluation_q3": "reward_q3"}
    rewards = rows[list(columns)].rename(columns=columns) / (
        task.evaluation_horizon or task.horizon
    )
    counts = rows[["trial", "solved_starts"]].assign(samples=rows.real_steps // task.action_repeat)
    return {"results": counts.join(rewards.round(4))}
