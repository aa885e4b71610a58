import pytest

from meshwright.rules.registry import temporary_overrides


@pytest.fixture(autouse=True)
def forget_rules():
    """Undoes each test's calls of `mw.register_rule`."""
    with temporary_overrides():
        yield
