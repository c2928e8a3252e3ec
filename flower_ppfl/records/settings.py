"""The building blocks of the factory config's tables."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from flower_ppfl.records.names import checked_name

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(strict=True, ge=1)]
Name = Annotated[str, AfterValidator(lambda name: checked_name(name, "name"))]


class ConfigTable(BaseModel):
    """A table in which a misspelt key is an error, since it could switch noise off unseen."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)
