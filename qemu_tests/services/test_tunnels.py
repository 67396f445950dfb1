from tests.services.test_tunnels import *  # noqa: F403
