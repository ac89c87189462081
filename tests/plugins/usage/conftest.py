import pytest

from usage_kit import metered, quick  # noqa: F401 (fixtures)


@pytest.fixture
def db(tmp_path):
    """Where the plugin's database is by default: beside the config."""
    return tmp_path / "usage.db"
