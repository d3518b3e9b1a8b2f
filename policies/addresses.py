"""The levels of domains, and the addresses that the web tool may connect to."""

import re
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from mobula.policies.errors import InputError
from mobula.policies.levels import Level

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Neither is on the internet, although `is_global` takes Azure's host agent, and in some Pythons the other, to be.
_NOT_GLOBAL = (ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24"))


def is_public(address: str) -> bool:
    """Whether an IP address is on the internet at large: not loopback, private, link-local or the like."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        carried = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(carried)) if carried else ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _NOT_GLOBAL)


class DomainLabels:
    """A policy's `domains`. A label covers subdomains, and the longest match wins. `*.name` covers only those."""

    def __init__(self, domains: Mapping[str, Level]) -> None:
        self._levels = {_checked(domain): level for domain, level in domains.items()}

    def of_url(self, url: str) -> Level:
        return self.of_host(urlsplit(url).hostname or "")

    def of_host(self, host: str) -> Level:
        name = _canonical(host)
        keys = [name, *(key for parent in _parents(name) for key in (f"*.{parent}", parent))]
        return next((self._levels[key] for key in keys if key in self._levels), Level.PUBLIC)

    def names(self, host: str) -> bool:
        """Whether the policy names this very host, itself or by `*.`, which lets it have a private address."""
        name = _canonical(host)
        return name in self._levels or any(f"*.{parent}" in self._levels for parent in _parents(name))


def _ip(host: str) -> str | None:
    try:
        return str(ip_address(host.strip("[]")))
    except ValueError:
        return None


def _canonical(host: str) -> str:
    try:
        return _ip(host) or host.encode("idna").decode().lower().rstrip(".")
    except UnicodeError:
        return ""


def _parents(name: str) -> list[str]:
    return [] if _ip(name) else [name[dot.end() :] for dot in re.finditer(r"\.", name)]


def _checked(domain: str) -> str:
    name = _canonical(domain.strip())
    if not _ip(name) and not re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", name):
        advice = "Give a host alone, with no scheme, port or path, as in 'wiki.example.com'."
        raise InputError(advice, ("policy", "domains", domain))
    return name
