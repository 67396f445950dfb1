"""Harbor on Ray. `test_harbor.py` runs this."""

import harbor_tasks as tasks


def test_the_oracle_solves_each_task_on_several_nodes(machines, tmp_path):
    names = [make(tmp_path / "set").name for make in (tasks.database, tasks.heredocs)]
    host = f"host=ray:{machines.ray.address}"
    assert tasks.run(tmp_path / "set", "oracle", "-k2", "-n4", "--ek", host) == sorted(
        (name, "{'reward': 1.0}") for name in names * 2
    )
    assert sum((home / "sandboxes").exists() for home in machines.homes) > 1
