"""A phase that runs a user's Python file."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from fedltf_core.settings.phases.base import (
    Phase,
    PhaseSettings,
    Run,
)

Name = Annotated[str, Field(pattern=r"^\w[\w-]*$")]

_FIELDS_OF_A_ROUND = {
    *("format_version", "phase", "round", "seconds", "sites", "left_out"),
    *("loss", "test_accuracy", "clean_loss", "corrupted_loss"),
}


class PluginSettings(PhaseSettings):
    """A phase whose task is a user's file. `digest` pins the file's content for the run."""

    sends = f"{Phase.sends}, and the numbers that the method's own file reports"

    type: Literal["own"]
    code: Name
    digest: str = ""
    reports: tuple[Name, ...] = ()
    options: dict[Name, StrictBool | StrictInt | float | str] = Field(default_factory=dict)

    @property
    def code_name(self) -> str:
        return self.code

    def conflict(self, name: str, run: Run) -> str | None:
        if conflict := super().conflict(name, run):
            return conflict
        if taken := _FIELDS_OF_A_ROUND & set(self.reports):
            return f"{name}.reports cannot have {min(taken)}, which every round records. Rename it."
        return None
