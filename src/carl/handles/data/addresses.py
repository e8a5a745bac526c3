"""Which addresses are the public internet's, and which of a host's may be reached."""

import re
import socket
from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from carl_core.errors import InputError, Refused

_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# What `is_global` lets through on some versions of Python, and Azure's address for its hosts.
_SPECIAL = tuple(
    map(
        ip_network,
        ["192.0.0.0/24", "192.88.99.0/24", "168.63.129.16", "2001::/23", "2002::/16", "3fff::/20"],
    )
)


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            # On a network with only IPv6, this is how every IPv4 host is reached.
            return is_public(str(IPv4Address(address.packed[12:])))
        if address not in _UNICAST or address.scope_id:
            return False
    special = address.is_multicast or any(address in each for each in _SPECIAL)
    return address.is_global and not special


def plain_host(written: str) -> tuple[str, bool]:
    """The one spelling that a policy sees, and whether an address was written in an odd way."""
    host = written.lower().removeprefix("[").removesuffix("]").removesuffix(".")
    try:
        if ":" in host:
            address = IPv6Address(host)
            return str(address.ipv4_mapped or address), address.ipv4_mapped is not None
        host = host.encode("idna").decode()
        if not re.fullmatch(r"[a-z0-9_.-]+(?<!\.)", host):
            raise ValueError(host)
        if re.fullmatch(r"[0-9]+|0x[0-9a-f]*", host.rpartition(".")[2]):
            # As resolvers read it: 2130706433, 0x7f.1 and 0177.0.0.1 are all 127.0.0.1.
            plain = socket.inet_ntoa(socket.inet_aton(host))
            return plain, plain != host
    except (ValueError, OSError) as error:
        raise InputError(
            "carl.url.invalid",
            f"'{written}' is not a host's name or address.",
            "Give it with no scheme or port, such as example.org or 127.0.0.1.",
        ) from error
    return host, False


def reachable(written: str, allowed: Collection[str]) -> list[str]:
    """A host's addresses. Connect to these and not to the name, whose next answer may differ."""
    host, odd = plain_host(written)
    if odd and host not in allowed:
        raise _private(f"{written} is an odd way to write {host}.", host)
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    found = list(dict.fromkeys(str(answer[4][0]) for answer in answers))
    if host not in allowed and not all(map(is_public, found)):
        raise _private(f"{host} is on this machine or a private network.", host)
    return found


def _private(message: str, host: str) -> Refused:
    return Refused("carl.url.private", message, f"If you mean it, pass --allow-private {host}.")
