"""The base of each request's schema, which ignores nothing that it is sent."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import pydantic
import pydantic_core

from ranvier.serving.web.refusals import Refusal


class Schema(pydantic.BaseModel):
    """A JSON object. A null is as good as an absent field, and an unknown field is an error."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    #: The protocol's options that Ranvier lacks, with the values at which they ask for nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """The request in `body`. No error quotes a value, which could be of any size."""
        try:
            content = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON that can be read: {error}.") from None
        try:
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            where = ".".join(map(str, first["loc"]))
            raise Refusal(400, f"{where or 'The body'}: {first['msg']}.", where or None) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise pydantic_core.PydanticCustomError("object", "Input should be a JSON object")
        fields, kept = cls.model_fields, {}
        for name, value in given.items():
            if value is None:
                continue
            if name in fields:
                kept[name] = value
            elif not any(_is_same(value, each) for each in cls.neutral.get(name, ())):
                message = f"This server does not support {name!r:.80}. Leave it out."
                raise Refusal(400, message, name, "unsupported_parameter")
        return kept


def _is_same(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def texts_or_ids(name: str, given: Any) -> list[str] | list[list[int]]:
    """The items of a field that has a text, a list of ids, or a list of either."""
    items = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    if all(type(each) is str for each in items):
        return items
    if all(type(each) is list and set(map(type, each)) == {int} for each in items):
        return items
    message = f"{name} must be a string, a list of token ids, or a list of either, and not empty."
    raise Refusal(400, message, name)
