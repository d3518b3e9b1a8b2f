"""The OpenAPI schema of bodies that are msgspec structs, of which FastAPI knows nothing."""

from typing import Any

import msgspec
from fastapi import FastAPI

from mobula.server.bodies import Problem

_REFERENCE = "#/components/schemas/{name}"


def _mapping(_: type) -> dict[str, Any]:
    """An event's `data` is the one type that msgspec does not know."""
    return {"type": "object"}


class Shapes:
    def __init__(self) -> None:
        self._components: dict[str, Any] = {}

    def __call__(self, takes: Any = None, gives: Any = None, media: str = "application/json") -> dict[str, Any]:
        """The arguments that describe a route."""
        responses = {
            200: {"content": self._content(gives, media)},
            "4XX": {"description": "Refused", "content": self._content(Problem)},
        }
        if not takes:
            return {"responses": responses}
        return {"responses": responses, "openapi_extra": {"requestBody": {"content": self._content(takes)}}}

    def _content(self, kind: Any, media: str = "application/json") -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE, schema_hook=_mapping)
        self._components |= components
        return {media: {"schema": schema}}

    def document(self, app: FastAPI) -> dict[str, Any]:
        document = app.openapi()
        document["components"]["schemas"] = self._components
        return document
