"""Whether a model call fits in what is left of a run's budget."""

from typing import NamedTuple

SHORTEST_REPLY = 64  # tokens; a call that may say less than this is not worth making


class Amount(NamedTuple):
    tokens: float = 0
    usd: float = 0


class Reservation(NamedTuple):
    output_tokens: int
    amount: Amount


def reserve(
    left: Amount, input_tokens: int, output_tokens: int, input_usd: float, usd_per_output_token: float
) -> Reservation | str:
    """The worst that a call can cost, with its reply shortened to fit; or else the name of the limit in its way."""
    by_tokens = left.tokens - input_tokens
    usd = left.usd - input_usd
    by_cost = -1 if usd < 0 else usd / usd_per_output_token if usd_per_output_token else output_tokens
    if min(by_tokens, by_cost) < min(SHORTEST_REPLY, output_tokens):
        return "max_tokens" if by_tokens <= by_cost else "max_cost_usd"
    allowed = int(min(output_tokens, by_tokens, by_cost))
    return Reservation(allowed, Amount(input_tokens + allowed, input_usd + allowed * usd_per_output_token))
