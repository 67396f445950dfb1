"""Racing a sandbox's verbs against a model, with real supervisors on the fake driver."""

import logging

from tests.fakes.host import forkserver
from tests.lifecycle import model


def races(seed, scratch, histories):
    logging.getLogger("keelvm").setLevel(logging.ERROR)  # Each history boots a warm guest.
    with forkserver() as spawn:
        return {"histories": histories, **model.explore(spawn, seed, histories)}
