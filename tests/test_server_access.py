"""The access policy of every kind of address. No socket is opened."""

import socket

import pytest
from starlette.datastructures import Headers

from neuralkg_sf import UserError
from neuralkg_sf.server.access import AccessPolicy

TOKEN = "0123456789abcdef"


def get_status_code(policy, path="/api/graph", **headers):
    headers = {"host": "localhost:8000"} | {k.replace("_", "-"): v for k, v in headers.items()}
    return (policy.find_violation(path, Headers(headers)) or [200])[0]


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2", "::1"])
def test_loopback_needs_no_token(address):
    assert get_status_code(AccessPolicy.from_address(address)) == 200


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_address_gets_random_token(address):
    policy = AccessPolicy.from_address(address)
    assert len(policy.token) >= 32 and policy.token != AccessPolicy.from_address(address).token
    assert get_status_code(policy) == 401
    authorization = f"bearer {policy.token}"
    for host in ("192.0.2.1:8000", "[2001:db8::1]", socket.gethostname().upper()):
        assert get_status_code(policy, host=host, authorization=authorization) == 200
    assert get_status_code(policy, host="other.example", authorization=authorization) == 400


@pytest.mark.parametrize("value", ["", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", "Bearer é"])
def test_wrong_token_is_refused(value):
    policy = AccessPolicy.from_address("127.0.0.1", token=TOKEN)
    assert get_status_code(policy, authorization=value) == 401


@pytest.mark.parametrize("token", ["", "short", f"{TOKEN} ", f"{TOKEN}é"])
def test_weak_or_malformed_token_is_an_error(token):
    with pytest.raises(UserError, match="NEURALKG_SF_TOKEN"):
        AccessPolicy.from_address("0.0.0.0", token=token)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000"])
def test_loopback_host_is_allowed(host):
    assert get_status_code(AccessPolicy(), host=host) == 200


@pytest.mark.parametrize("path", ["/", "/api/graph"])
@pytest.mark.parametrize(
    "host",
    ["", "localhost.example", "127.0.0.1.example", "localhost:1@a.example", "192.0.2.1", "[::1"],
)
def test_other_host_is_refused(host, path):
    assert get_status_code(AccessPolicy(), path, host=host) == 400


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"origin": "http://localhost:8000"}, 200),
        ({"origin": "https://graph.example", "sec_fetch_site": "same-origin"}, 200),
        ({"sec_fetch_site": "none"}, 200),
        ({"origin": "http://localhost:8001"}, 403),
        ({"origin": "null"}, 403),
        ({"sec_fetch_site": "cross-site"}, 403),
    ],
)
def test_api_is_for_same_origin_and_page_is_for_any(headers, expected_status):
    assert get_status_code(AccessPolicy(), **headers) == expected_status
    assert get_status_code(AccessPolicy(), "/", **headers) == 200
