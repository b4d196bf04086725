"""Reading new logs as a saved model's own were read."""

from typing import Any

from rollcast.core.errors import RollcastError, validating
from rollcast.data.logs.spec import LogSpec
from rollcast.storage.manifest import Manifest

FIXED = ("angle", "stride", "history")


def spec_for(manifest: Manifest, changes: dict[str, Any]) -> LogSpec:
    """`changes` are for logs whose columns have other names, or that need resampling."""
    if fixed := [key for key in FIXED if key in changes]:
        raise RollcastError(f"{fixed[0]} is part of the model, and cannot change after fitting")
    layout = manifest.layout
    saved = manifest.logs or LogSpec(history=layout.history)
    with validating("settings"):
        spec = LogSpec(**{**saved.model_dump(), "angle": (), **changes})
        if len(spec.state) != layout.n_state:
            return spec if "state" in changes else spec.model_copy(update={"angle": saved.angle})
        return spec.model_copy(update={"angle": tuple(spec.state[i] for i in layout.angles)})


def check_widths(manifest: Manifest, n_state: int, n_action: int) -> None:
    layout = manifest.layout
    if (n_state, n_action) != (layout.n_state, layout.n_action):
        raise RollcastError(
            f"the logs have {n_state} states and {n_action} actions, but the model takes "
            f"{', '.join(layout.state_names)} and {', '.join(layout.action_names)}"
        )
