"""Nothing here leaves loopback: the guard is tried as a function, and against this file's own server."""

import asyncio
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from support.workspace import CONFIDENTIAL, INTERNAL, PUBLIC, refused

from mobula.policies.addresses import DomainLabels, is_public
from mobula.policies.errors import InputError
from mobula.runtime.spec import Policy
from mobula.runtime.tools.base import Access, ToolError
from mobula.runtime.tools.web import runners

PAGE = "<meta charset=latin-1><script>code()</script><h1>Café</h1><a href='/x'>link</a>".encode("latin-1")


def test_the_guard():
    assert all(map(is_public, ["93.184.216.34", "2606:4700::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]))
    guarded = (
        "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192 "
        "224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 "
        "64:ff9b::a00:1 2002:7f00:1:: 2130706433 name"
    )
    assert [address for address in guarded.split() if is_public(address)] == []


def test_domain_labels():
    labels = DomainLabels({"Corp.Example.": INTERNAL, "hr.corp.example": CONFIDENTIAL, "*.bücher.test": INTERNAL})
    urls = ["CORP.example./a", "a.corp.example:81", "x.hr.corp.example", "notcorp.example", "corp.example@other.test"]
    assert [labels.of_url(f"https://{url}") for url in urls] == [INTERNAL, INTERNAL, CONFIDENTIAL, PUBLIC, PUBLIC]
    assert labels.names("a.xn--bcher-kva.test") and labels.names("corp.example") and not labels.names("a.corp.example")
    for bad in ("https://a.test", "a.test:80", "a.test/x", "", "*"):
        with pytest.raises(InputError, match="host alone"):
            DomainLabels({bad: INTERNAL})


class Site:
    """Every name resolves to its server, and it notes each lookup and request."""

    def __init__(self, monkeypatch):
        self.lookups, self.requests = [], []
        resolve = socket.getaddrinfo

        def lookup(host, *arguments, **options):
            self.lookups += [host] if host != "127.0.0.1" else []
            return resolve("127.0.0.1", *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", lookup)

    async def handle(self, request):
        self.requests.append(request.url.host)
        if request.path == "/to":
            raise web.HTTPFound(request.query.get("url", "/to").replace("PORT", str(request.url.port)))
        if request.path == "/endless":
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(b"x" * 65536)
        return web.Response(body=PAGE, content_type="text/html", status=200 if request.path == "/" else 404)

    def fetch(self, host, path="/", taint=PUBLIC, ceiling=INTERNAL, **arguments):
        domains = {"open.test": PUBLIC, "wiki.test": INTERNAL, "hr.test": CONFIDENTIAL}

        async def scenario():
            app = web.Application()
            app.router.add_get("/{path:.*}", self.handle)
            async with Server(app, host="127.0.0.1") as server:
                given = {"url": f"http://{host}:{server.port}{path}"} | arguments
                try:
                    return await runners(Policy(domains=domains))["web_fetch"](given, Access(taint, ceiling))
                except ToolError as error:
                    return error.outcome

        return asyncio.run(scenario())


@pytest.fixture
def site(monkeypatch):
    return Site(monkeypatch)


def test_a_page_comes_as_markdown_at_its_domains_level(site):
    page = site.fetch("wiki.test")
    assert (page.text, page.level) == ("# Café\n\n[link](/x)", INTERNAL)
    assert site.lookups == ["wiki.test"]  # so the address that was checked is the one that was used
    assert "<h1>" in site.fetch("open.test", raw=True).text
    assert site.fetch("open.test", start_index=2, max_length=4).text.startswith("Café\n[Cut. To go on")
    missing = site.fetch("open.test", "/missing")
    assert missing.failed and missing.text.startswith("HTTP 404")


def test_levels_are_checked_before_any_lookup(site):
    assert refused(site.fetch("open.test", taint=INTERNAL)) and refused(site.fetch("HR.test."))
    assert site.lookups == site.requests == []


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "other.test", "sub.open.test"])
def test_a_local_address_needs_naming(site, host):
    assert refused(site.fetch(host)) and site.requests == []
    assert refused(site.fetch("open.test", f"/to?url=http://{host}:PORT/")) and site.requests == ["open.test"]


def test_each_redirect_passes_the_flow_rule(site):
    assert site.fetch("open.test", "/to?url=http://wiki.test:PORT/").level is INTERNAL
    for start, end in (("wiki.test", "open.test"), ("open.test", "hr.test")):
        site.lookups.clear()
        outcome = site.fetch(start, f"/to?url=http://{end}:PORT/")
        assert refused(outcome) and end not in outcome.text and site.lookups == [start]


def test_bounds_and_bad_urls(site):
    assert "more than 10 times" in site.fetch("open.test", "/to").text
    assert len(site.fetch("open.test", "/endless", max_length=10**9).text) < 20_200
    assert "not an http" in site.fetch("open.test", "/to?url=ftp://open.test/").text
    for url in ("file:///notes.txt", "http://", "http://[", "http://a:99999", "http://a/" + "x" * 9000):
        assert "not an http" in site.fetch("", url=url).text
