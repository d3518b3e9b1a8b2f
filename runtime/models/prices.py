"""What a model call costs, in US dollars."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from mobula.runtime.history import Tokens
from mobula.runtime.models.endpoints import split_name
from mobula.runtime.spec import Model

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

Price = Callable[[Tokens], float]


def price(model: Model) -> Price | None:
    """The model's own price, else the published one, else None. The first look-up imports the published prices."""
    per_input, per_output = model.input_usd_per_million, model.output_usd_per_million
    if per_input is not None and per_output is not None:
        return lambda tokens: (tokens.input * per_input + tokens.output * per_output) / 1e6
    provider, name = split_name(model.name)
    if provider == "local":
        return lambda tokens: 0.0

    from genai_prices.data_snapshot import get_snapshot

    # A server that is not a known seller is taken for a gateway to the vendor whose format it speaks.
    sellers: list[tuple[str | None, str | None]] = [(None, model.base_url)] if model.base_url else []
    sellers.append(("anthropic" if provider == "anthropic" else "openai", None))
    for seller, url in sellers:
        with suppress(LookupError):
            _, listed = get_snapshot().find_provider_model(name, None, seller, url)
            return _in_floats(listed.get_prices(datetime.now(UTC)))
    return None


def _in_floats(listed: "ModelPrice") -> Price | None:
    """The library's own arithmetic validates and uses decimals at each call, which costs as much as a whole step."""
    from genai_prices.types import TieredPrices

    if listed.input_mtok is None or listed.output_mtok is None:
        return None
    cached = [listed.input_mtok if rate is None else rate for rate in (listed.cache_read_mtok, listed.cache_write_mtok)]
    rates = [
        rate if isinstance(rate, TieredPrices) else TieredPrices(rate, [])
        for rate in (listed.input_mtok, *cached, listed.output_mtok)
    ]

    def above(start: int) -> list[float]:
        return [float([r.base, *(tier.price for tier in r.tiers if tier.start <= start)][-1]) / 1e6 for r in rates]

    base = above(-1)
    tiers = [(start, above(start)) for start in sorted({tier.start for rate in rates for tier in rate.tiers})]

    def cost(tokens: Tokens) -> float:
        fresh, read, write, output = base
        for start, higher in tiers:
            if tokens.input > start:
                fresh, read, write, output = higher
        uncached = max(0, tokens.input - tokens.cache_read - tokens.cache_write)
        return uncached * fresh + tokens.cache_read * read + tokens.cache_write * write + tokens.output * output

    return cost
