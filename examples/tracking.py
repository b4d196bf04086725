"""A reward of your own, which depends on time: hang for two seconds, then swing up.

rollcast learn examples.tracking:task --out runs/tracking
"""

import jax.numpy as jnp

import rollcast


def reward(state, action, next_state, step):
    height, speed = next_state[0], next_state[2]
    wanted = jnp.where(step < 20, -1.0, 1.0)
    return jnp.exp(-((height - wanted) ** 2) - 0.05 * speed**2) - 0.01 * action[0] ** 2


task = rollcast.Task(env="Pendulum-v1", horizon=70, action_repeat=2, reward=reward)
