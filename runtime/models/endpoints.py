"""From a model as the user wrote it to the server, key and limits that it stands for."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from mobula.policies.errors import InputError, Place
from mobula.policies.levels import Level
from mobula.runtime.models.base import Endpoint, Provider
from mobula.runtime.spec import Model

DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM2-1.7B-Instruct"
KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


class _Vendor(NamedTuple):
    url: str
    url_variable: str
    key_variable: str
    context_tokens: int


_OPENAI = _Vendor("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY", 128_000)
_ANTHROPIC = _Vendor("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", 200_000)
_VENDORS: dict[Provider, _Vendor | None] = {
    "openai": _OPENAI,
    "responses": _OPENAI,
    "anthropic": _ANTHROPIC,
    "local": None,
}
_LOCAL_CONTEXT_TOKENS = 8192
_VISIBLE_ASCII = re.compile(r"[!-~]+")


@lru_cache(maxsize=1024)
def split_name(name: str) -> tuple[Provider, str]:
    """The provider that a model's name starts with, and the rest."""
    prefix, _, rest = name.partition(":")
    for provider in _VENDORS:
        if provider == prefix.strip().lower() and rest.strip():
            return provider, rest.strip()
    prefixes = ", ".join(f"{provider}:" for provider in _VENDORS)
    raise InputError(f"{name!r} is not a provider and a model, such as 'openai:gpt-5'. The providers are {prefixes}")


def variables(model: Model) -> list[str]:
    """The environment variables that `resolve` reads for this model."""
    vendor = _VENDORS[split_name(model.name)[0]]
    if vendor is None:
        return []
    if model.base_url is not None:
        return [model.api_key_env] if model.api_key_env else []
    return [vendor.url_variable, model.api_key_env or vendor.key_variable]


def ceiling_of(model: Model) -> Level:
    """The highest level that the model may be sent."""
    return model.ceiling or (Level.RESTRICTED if split_name(model.name)[0] == "local" else Level.CONFIDENTIAL)


def window_of(model: Model) -> int:
    """The size of the model's context, in tokens."""
    vendor = _VENDORS[split_name(model.name)[0]]
    return model.context_tokens or (vendor.context_tokens if vendor else _LOCAL_CONTEXT_TOKENS)


def keys_among(names: Iterable[str]) -> list[str]:
    """Of the variables that models read, those that hold keys."""
    return [name for name in names if name not in (_OPENAI.url_variable, _ANTHROPIC.url_variable)]


def resolve(model: Model, env: Mapping[str, str]) -> Endpoint:
    """Apply the defaults and the environment, or raise `InputError`."""
    provider, name = split_name(model.name)
    if (model.input_usd_per_million is None) != (model.output_usd_per_million is None):
        raise InputError(f"{model.name} has half a price. Set both input_usd_per_million and output_usd_per_million.")
    vendor = _VENDORS[provider]
    if vendor is None:
        if model.base_url is not None or model.api_key_env is not None:
            raise InputError(f"A local: model takes no base_url or api_key_env. For a server, use 'openai:{name}'.")
        url, key = "", None
    else:
        if model.base_url is not None:
            url = _checked_url(model.base_url, "The base URL", ("base_url",))
        else:
            url = _checked_url(env.get(vendor.url_variable, "").strip() or vendor.url, vendor.url_variable, ())
        key = _key(model, vendor, url, env)
    return Endpoint(
        provider=provider,
        model=name,
        url=url,
        key=key,
        ceiling=ceiling_of(model),
        context_tokens=window_of(model),
        max_output_tokens=model.max_output_tokens,
    )


def _checked_url(url: str, source: str, place: Place) -> str:
    """The errors leave the URL out, since a bad one may hold a secret."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not url.isprintable() or " " in url:
        raise InputError(f"{source} is not an http or https URL, such as http://127.0.0.1:8000/v1.", place)
    if parts.username is not None:
        raise InputError(f"{source} holds a user name or password. Remove it, and use api_key_env.", place)
    return parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()


def _key(model: Model, vendor: _Vendor, url: str, env: Mapping[str, str]) -> str | None:
    if model.api_key_env is not None and not model.api_key_env.isidentifier():
        raise InputError("Give the name of an environment variable, such as MY_KEY, not a key.", ("api_key_env",))
    variable = model.api_key_env or (vendor.key_variable if model.base_url is None else None)
    if key := variable and env.get(variable, "").strip():
        if not _VISIBLE_ASCII.fullmatch(key):
            raise InputError(f"{variable} holds a space, a line break or a character outside ASCII. Copy it again.")
        return key
    if model.api_key_env is None and urlsplit(url).hostname != urlsplit(vendor.url).hostname:
        return None  # a compatible server may need none
    if variable is None:
        raise InputError(
            f"{model.name} has its own base_url, so it gets only the key that api_key_env names. "
            f"Add api_key_env: {vendor.key_variable}."
        )
    raise InputError(f"{model.name} needs an API key. Set the environment variable {variable}.")
