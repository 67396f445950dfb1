from tests.lifecycle import model


def test_racing_verbs_lose_nothing(spawn_supervisor):
    """`make soak ARGS=races` runs many more histories."""
    counts = model.explore(spawn_supervisor, 1, histories=3)
    assert counts["races"]
