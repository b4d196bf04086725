"""Where a sweep's cells run."""

from pydantic import model_validator

from rollcast.core.settings import Settings, setting


class Running(Settings):
    """The settings that `sweep` and `reproduce` share."""

    scheduler: str | None = setting(
        None, "The address of a Dask scheduler", "a local cluster", min_length=1
    )
    workers: int | None = setting(
        None,
        "The processes of the local cluster",
        "one for each core, or for each GPU",
        ge=1,
        le=512,
    )
    save_minutes: float = setting(
        5.0, "How often a cell's progress is saved, at its next epoch or trial", gt=0
    )
    dry_run: bool = setting(False, "Run nothing: list the cells, and report those finished")

    @model_validator(mode="after")
    def _has_one_cluster(self) -> "Running":
        if self.scheduler and self.workers:
            raise ValueError("workers is the size of the local cluster; a scheduler has its own")
        return self
