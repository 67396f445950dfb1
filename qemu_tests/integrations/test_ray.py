"""Runs `in_a_cluster.py`."""

import pytest

from keelvm import Sandbox, build_image


def test_one_url_serves_both_apis(run_in_a_cluster):
    Sandbox.start(image="minimal").stop()
    run_in_a_cluster("in_a_cluster.py", "-k", "serves_both_apis")


@pytest.mark.timeout(3000)
def test_the_rest(run_in_a_cluster, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM minimal\nRUN true")
    build_image(tmp_path, name="any", allow=[])
    run_in_a_cluster("in_a_cluster.py", "-k", "not serves_both_apis")
