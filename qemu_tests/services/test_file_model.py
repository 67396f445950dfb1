from tests.services.test_file_model import *  # noqa: F403
