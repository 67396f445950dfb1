from tests.services.test_reconnecting import *  # noqa: F403
