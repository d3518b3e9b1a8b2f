"""The scripted server that other tests rely on."""

import asyncio

import openai
import pytest
from support.provider import Provider, call, error, hang, say

CALL = {"id": "a", "type": "function", "function": {"name": "view", "arguments": '{"path": "x"}'}}
ASKED = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [CALL]}]
RESULT = {"role": "tool", "tool_call_id": "a", "content": "found"}


def complete(provider, messages, timeout=10):
    with (
        openai.OpenAI(base_url=provider.url, api_key="k", max_retries=0, timeout=timeout) as sdk,
        sdk.chat.completions.stream(model="scripted", messages=messages) as stream,
    ):
        return stream.get_final_completion().choices[0].message


def test_the_sdk_reads_what_a_script_returns():
    async def script(request):
        await asyncio.sleep(0)
        return [say(request.new), call("task", name="n")]

    with Provider(script) as provider:
        history = [{"role": "system", "content": "Be brief."}, *ASKED, RESULT, {"role": "user", "content": "Mail."}]
        message = complete(provider, history)
    assert (message.content, message.tool_calls[0].function.arguments) == ("found\nMail.", '{"name": "n"}')
    (seen,) = provider.requests
    assert (seen.system, seen.prompt, seen.last, seen.results, seen.step) == ("Be brief.", "Go.", "Mail.", ["found"], 1)
    assert seen.text == 'Be brief.\nGo.\n{"path": "x"}\nfound\nMail.'


def test_errors_hangs_and_invalid_histories():
    broken = {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "view", "arguments": ""}}]}
    with Provider(lambda request: error(429, "slow", retry_after=2)) as provider:
        with pytest.raises(openai.RateLimitError) as caught:
            complete(provider, ASKED[:1])
        assert caught.value.response.headers["Retry-After"] == "2"
        for history in (ASKED, [*ASKED, ASKED[0], RESULT], [*ASKED, RESULT] * 2, [RESULT], [broken, RESULT]):
            with pytest.raises(openai.BadRequestError):
                complete(provider, history)
        provider.script = lambda request: hang()
        with pytest.raises(openai.APITimeoutError):
            complete(provider, ASKED[:1], timeout=0.1)


def test_a_script_that_raises_fails_the_test():
    with pytest.raises(ZeroDivisionError), Provider(lambda _: 1 / 0) as provider, pytest.raises(openai.BadRequestError):
        complete(provider, ASKED[:1])
