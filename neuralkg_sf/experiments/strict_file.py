"""What sweep files and study files share: strict validation, and a limit on their size."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.errors import UserError

MAX_RUN_COUNT = 100_000


class StrictModel(BaseModel):
    """An immutable part of a YAML file, in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def read_file(cls, path: str) -> Self:
        """Read and validate the YAML file at `path`.

        Raises:
            UserError: If the file is unreadable or invalid. The message names the first bad key.
        """
        try:
            return cls.model_validate(read_yaml(path))
        except ValidationError as error:
            problem = error.errors()[0]
            location = ", ".join(filter(None, [path, ".".join(map(str, problem["loc"]))]))
            reason = problem["msg"].removeprefix("Value error, ")
            raise UserError(f"{location}: {reason}.") from None
