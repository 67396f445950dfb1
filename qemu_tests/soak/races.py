"""Racing a sandbox's verbs against a model, with real supervisors on the fake driver."""

from tests.fakes.host import forkserver
from tests.lifecycle import model


def races(seed, scratch, histories):
    with forkserver() as spawn:
        return {"histories": histories, **model.explore(spawn, seed, histories)}
