"""The run's budget. A call's worst cost is set aside before it is made, so parallel agents cannot overshoot."""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING

from mobula.policies.budget import Amount, Reservation, reserve
from mobula.runtime import records as r
from mobula.runtime.history import Tokens
from mobula.runtime.spec import Model
from mobula.runtime.state.session import Session
from mobula.runtime.threads import in_thread

if TYPE_CHECKING:
    from mobula.runtime.supervision.run import Run

_DEFAULT_REPLY = 8192  # tokens that a reply may take under a token or cost limit


class Budget:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._held: list[Reservation] = []
        self._looked_up: set[Model] = set()
        self._undercount = 0  # the most by which a server's count of a prompt has passed our estimate

    async def reserve(self, model: Model, prompt_tokens: int) -> Reservation | None:
        """Wait until a call fits, or pause the run if it never will. Record the request before the next await."""
        run, limits = self._run, self._run.limits
        if model not in self._looked_up:
            self._looked_up.add(model)
            run.spawn(self._look_up_price(model))
        while True:
            await run.pausing.gate()
            if limits.max_model_calls is not None and run.state.usage.model_calls >= limits.max_model_calls:
                await self._spent("max_model_calls")
            if limits.max_tokens is None and limits.max_cost_usd is None:
                return None
            endpoint = run.grants.endpoint(model)
            wanted = endpoint.max_output_tokens or min(_DEFAULT_REPLY, endpoint.context_tokens // 4)
            fit = self._fit(model, prompt_tokens + self._undercount, wanted)
            if isinstance(fit, Reservation) and (fit.output_tokens == wanted or not self._held):
                self._held.append(fit)
                return fit
            if isinstance(fit, str) and not self._held:
                await self._spent(fit)
            held = len(self._held)
            await run.until("budget", lambda: len(self._held) != held)  # noqa: B023

    async def _look_up_price(self, model: Model) -> None:
        """While the first call is on its way, since the published prices are slow to load."""
        await asyncio.sleep(0.01)
        await in_thread(self._run.grants.price, model)

    def release(self, reservation: Reservation | None) -> None:
        if reservation:
            self._held.remove(reservation)
            self._run.changed("budget")

    def count(self, session: Session, model: Model, tokens: Tokens, prompt_tokens: int) -> None:
        price = self._run.grants.price(model)
        self._undercount = max(self._undercount, tokens.input - prompt_tokens)
        self._run.record(r.UsageCounted(tokens, price(tokens) if price else None), session)

    def _fit(self, model: Model, prompt_tokens: int, wanted: int) -> Reservation | str:
        limits, usage = self._run.limits, self._run.state.usage
        tokens = math.inf if limits.max_tokens is None else limits.max_tokens - usage.input_tokens - usage.output_tokens
        usd = math.inf if limits.max_cost_usd is None else limits.max_cost_usd - (usage.cost_usd or 0)
        left = Amount(tokens - sum(h.amount.tokens for h in self._held), usd - sum(h.amount.usd for h in self._held))
        price = self._run.grants.price(model) or (lambda _: 0.0)
        prompt = max(price(Tokens(prompt_tokens)), price(Tokens(prompt_tokens, cache_write=prompt_tokens)))
        reply = price(Tokens(prompt_tokens, wanted)) - price(Tokens(prompt_tokens))
        return reserve(left, prompt_tokens, wanted, prompt, reply / wanted)

    def _reason(self, limit: str) -> str:
        value = getattr(self._run.limits, limit)
        return f"The run reached its limit {limit}={value:.12g}. Resume it with a higher one: --limit {limit}=…"

    async def _spent(self, limit: str) -> None:
        self._run.pausing.begin(self._reason(limit))
        await self._run.park()

    def watch_clock(self) -> None:
        run, most = self._run, self._run.limits.max_seconds
        if most is not None:
            deadline = run.now() + most - run.state.seconds_worked(run.now()) if run.state.running else None
            run.at("max_seconds", deadline, lambda: run.pausing.interrupt(self._reason("max_seconds")))
