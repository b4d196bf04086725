"""Reading new logs as a saved model's own were read."""

from typing import Any

from rollcast.core.errors import RollcastError
from rollcast.data.logs.spec import LogSpec
from rollcast.storage.manifest import Manifest

FIXED = ("angle", "stride", "history")


def spec_for(manifest: Manifest, changes: dict[str, Any]) -> LogSpec:
    """`changes` are for logs whose columns have other names, or that need resampling."""
    if fixed := [key for key in FIXED if key in changes]:
        raise RollcastError(f"{fixed[0]} is part of the model, and cannot change after fitting")
    layout = manifest.layout
    saved = manifest.logs or LogSpec(history=layout.history)
    # Columns that were taken whole are asked for by name, so that their order cannot matter.
    named = {
        "state": saved.state or layout.state_names,
        "action": saved.action or layout.action_names,
    }
    spec = LogSpec(**{**saved.model_dump(), **named, "angle": (), **changes})
    _check_widths(manifest, len(spec.state), len(spec.action))
    return spec.model_copy(update={"angle": tuple(spec.state[i] for i in layout.angles)})


def _check_widths(manifest: Manifest, n_state: int, n_action: int) -> None:
    layout = manifest.layout
    if (n_state, n_action) != (layout.n_state, layout.n_action):
        raise RollcastError(
            f"the logs have {n_state} states and {n_action} actions, but the model takes "
            f"{', '.join(layout.state_names)} and {', '.join(layout.action_names)}"
        )
