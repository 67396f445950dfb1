"""Harbor on Ray. `test_harbor.py` runs this."""

import harbor_tasks as tasks


def test_the_oracle_solves_each_task_on_several_nodes(machines, tmp_path):
    def nodes_with_images():
        return sum(any(home.glob("store/[!.]*")) for home in machines.homes)

    assert not nodes_with_images()
    names = [make(tmp_path / "set").name for make in (tasks.database, tasks.heredocs)]
    host = f"host=ray:{machines.ray.address}"
    assert tasks.run(tmp_path / "set", "oracle", "-k2", "-n4", "--ek", host) == sorted(
        (name, "{'reward': 1.0}") for name in names * 2
    )
    assert nodes_with_images() > 1
