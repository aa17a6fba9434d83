"""The base class of option sections, and the function that declares an option."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from neuralkg_sf.errors import UserError

# What an option may require of a model: one of the two tasks, or a capability.
LINK_PREDICTION = "link_prediction"
NODE_CLASSIFICATION = "node_classification"
ENTITY_EMBEDDINGS = "entity_embeddings"

PositiveInt = Annotated[int, Field(ge=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def option(
    default: Any,
    description: str,
    requires: str | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Any:
    """Declare a field of a `Section`.

    Args:
        default: The value unless the model class, a file or a flag sets another.
        description: The help text.
        requires: The task or capability without which a model does not read the option.
        aliases: Other lower-case spellings of a `Literal` option's choices.
    """
    metadata: dict[str, Any] = {"requires": requires, "aliases": dict(aliases or {})}
    return Field(default, description=description, json_schema_extra=metadata)


def get_requirement(field: FieldInfo) -> str | None:
    """Return the task or capability that an option requires, if any."""
    return _get_metadata(field).get("requires")


def get_choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the values of a `Literal` option; empty for any other type."""
    types = (field.annotation, *get_args(field.annotation))
    return next((get_args(each) for each in types if get_origin(each) is Literal), ())


def is_boolean(field: FieldInfo) -> bool:
    """Return whether an option accepts True and False."""
    return bool in (field.annotation, *get_args(field.annotation))


def _get_metadata(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


class Section(BaseModel):
    """An immutable, validated group of options. Each field is a flag and a YAML key."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate the keys of `options` that this section declares, and ignore the others.

        Raises:
            UserError: If a value or a combination of values is invalid.
        """
        declared = {key: value for key, value in options.items() if key in cls.model_fields}
        try:
            return cls(**declared)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            reason = reason[0].lower() + reason[1:]
            if not problem["loc"]:
                raise UserError(f"Bad options: {reason}.") from None
            key = str(problem["loc"][0])
            raise UserError(f"Bad value {declared[key]!r:.200} for {key}: {reason}.") from None

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, str | int) and (choices := get_choices(field)):
            spellings = {str(choice).lower(): choice for choice in choices}
            spellings |= _get_metadata(field).get("aliases", {})
            return spellings.get(str(value).lower(), value)
        if isinstance(value, bool) and not is_boolean(field):
            raise ValueError("expected a value other than true or false")
        return value
