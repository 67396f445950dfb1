from tests.services.test_server import *  # noqa: F403
