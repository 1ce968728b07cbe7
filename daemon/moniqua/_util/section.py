"""The base of every table in job.toml."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Each field's `description` becomes its comment in job.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
