"""Drive the learning loop by hand, as on a real rig: python examples/rig.py runs/rig

`run_on_rig` simulates a draining tank. Replace it with code that talks to your hardware.
"""

import sys

import numpy as np

import rollcast

TASK = rollcast.Task(
    state=["level"],
    actions={"pump": (0, 100)},
    horizon=30,
    target={"level": 0.6},
    weights={"level": 30},
)


def run_on_rig(controller):
    states, actions = [np.array([0.1])], []
    for _ in range(TASK.horizon):
        actions.append(controller(states[-1]))
        states.append(states[-1] + 0.002 * actions[-1] - 0.12 * np.sqrt(states[-1].clip(0)))
    return states, actions


learner = rollcast.Learner(TASK, sys.argv[1])
exploring = iter(learner.random_actions())
learner.add_episode(*run_on_rig(lambda level: next(exploring)))
for _ in range(2):
    states, actions = run_on_rig(learner.improve().act)
    learner.add_episode(states, actions)
    print(f"final level {states[-1][0]:.3f}")
print(learner.report())
