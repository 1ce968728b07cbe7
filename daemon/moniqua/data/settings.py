"""The [data] table of job.toml: what every device does with its files."""

import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from moniqua._util.section import Section
from moniqua._util.text import comma_list

MAX_IMAGE_SIDE = 4096
Holdout = Literal["auto"] | Annotated[float, Field(ge=0, lt=1)]


class Column(Section):
    """One column of a table, and how it becomes inputs of the model."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    use: Literal["number", "category", "ignore"]
    mean: float = 0.0  # also stands in for a blank
    std: float = Field(default=1.0, gt=0)
    values: list[str] = Field(default=[])  # of a category: one input each
    reason: str = ""  # why it is ignored

    @property
    def width(self) -> int:
        return {"number": 1, "category": len(self.values), "ignore": 0}[self.use]


class PixelScale(Section):
    """(pixel / 255 - mean) / std, with one number for all channels or one for each."""

    mean: list[float] = Field(min_length=1)
    std: list[Annotated[float, Field(gt=0)]] = Field(min_length=1)

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_number(cls, value: object) -> object:
        return [value] if isinstance(value, int | float) else value


class DataSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    classes: list[str] = Field(
        [], description="Class names, in the order of the model's outputs. If empty, labels count from 0."
    )
    class_counts: list[Annotated[int, Field(ge=0)]] = Field(
        [], description='Samples of each class that init saw. class_weights = "balanced" reads them.'
    )
    samples: int = Field(0, ge=0, description="How many samples init saw.")
    magnitude: float = Field(
        0.0,
        ge=0,
        description="Root mean square of the arrays that init saw. Data far from it gets a warning.",
    )
    normalize: Literal["unstated", "none", "unit", "imagenet", "standard"] | PixelScale = Field(
        "unstated",
        description='Scaling before the model. Pixels: "none" (0 to 255), "unit" (0 to 1), "imagenet", or '
        '{mean = [...], std = [...]} after "unit". Tables: "none", or "standard" for each column\'s mean '
        "and std. A built-in model scales inside its graph.",
    )
    image_size: list[Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]] = Field(
        [], description="[height, width] of photos, where the model's input leaves it open."
    )
    holdout: Holdout = Field(
        0.0,
        description='What each device keeps back for scoring: "auto" for a share from all over its data, or '
        "a share from its end.",
    )
    label: list[str] = Field([], description="The column or columns of a table that the model predicts.")
    label_std: list[Annotated[float, Field(gt=0)]] = Field(
        [],
        description="For squared error, the labels' standard deviation. With one for each output, each "
        "error is divided by its own, so that unlike units count alike.",
    )
    columns: list[Column] = Field(
        [], description='A table\'s other columns, in input order: "number", "category" or "ignore".'
    )

    @field_validator("classes", "label", "image_size", mode="before")
    @classmethod
    def _list_from_text(cls, value: object) -> object:
        return comma_list(str(value)) if isinstance(value, str | int) else value

    @field_validator("classes")
    @classmethod
    def _range(cls, names: list[str]) -> list[str]:
        match = re.fullmatch(r"(\d{1,5})\.\.(\d{1,5})", names[0]) if len(names) == 1 else None
        return [str(number) for number in range(int(match[1]), int(match[2]) + 1)] if match else names

    @field_validator("image_size")
    @classmethod
    def _two_sides(cls, sides: list[int]) -> list[int]:
        if len(sides) > 2:
            raise ValueError("Give a height and a width")
        return sides * 2 if len(sides) == 1 else sides

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("A class is named twice in classes")
        return self

    @property
    def pixel_scale(self) -> PixelScale | None:
        if self.normalize == "unit":
            return PixelScale(mean=[0], std=[1])
        if self.normalize == "imagenet":
            return PixelScale(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
        return self.normalize if isinstance(self.normalize, PixelScale) else None
