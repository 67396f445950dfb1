from tests.services.test_folders import *  # noqa: F403
