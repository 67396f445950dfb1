from tests.services.test_watches import *  # noqa: F403
