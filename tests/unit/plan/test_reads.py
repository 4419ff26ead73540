import pytest

from lightning_memviz.plan.network.reads import is_a_read


@pytest.mark.parametrize(
    ("method", "host", "path", "expected"),
    [
        ("head", "hub.invalid", "/a/b/resolve/main/config.json", True),
        ("POST", "hub.invalid", "/api/datasets/a/b/paths-info/main", True),
        ("POST", "hub.invalid", "/api/models/a/b/commit/main?x=/paths-info/y", False),
        ("POST", "login.invalid", "/token", True),
        ("POST", "login.invalid", "/tenant/oauth2/v2.0/token", True),
        ("POST", "store.invalid", "/bucket/token", False),
        ("PUT", "store.invalid", "/token", False),
        ("POST", "sts.eu-west-1.amazonaws.com", "/", True),
        ("POST", "sts.s3.eu-west-1.amazonaws.com", "/?delete", False),
        ("POST", "sts.s3.amazonaws.com", "/?delete", False),
        ("POST", "store.invalid", "/bucket?delete", False),
        ("PATCH", "store.invalid", "/row", False),
    ],
)
def test_which_requests_read(method, host, path, expected):
    """Nothing is sent: these are only texts."""
    assert is_a_read(method, host, path) == expected
