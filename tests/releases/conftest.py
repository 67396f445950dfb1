from tests.releases.versions import release  # noqa: F401
