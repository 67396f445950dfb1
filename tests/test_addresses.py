"""The addresses that a guest's resolver gives to names."""

from ipaddress import ip_address, ip_network

from initd.network.egress.resolver import MAX_NAMES, NETWORK, Addresses


def test_a_name_keeps_its_address_while_it_is_pinned_or_in_use():
    addresses = Addresses()
    before = {name: addresses.of(name) for name in ("pinned", "unpinned", "used", "unused")}
    addresses.pin(["pinned", "unpinned", "pinned"])
    addresses.pin(["pinned"])
    assert {name: addresses.of(name) for name in before} == before

    given = []
    for number in range(70_000):  # More than there are addresses.
        given.append(addresses.of(f"n{number}"))
        assert addresses.of("used") == before["used"]
        if number == MAX_NAMES:
            found = [addresses.names.get(address) for address in before.values()]
            assert found == ["pinned", None, "used", None]
    assert len(set(given[:60_000])) == 60_000
    assert all(ip_address(address) in ip_network(NETWORK) for address in set(given))
    assert not {before["pinned"], before["used"]} & set(given)
    assert sum(addresses.names.get(address) is not None for address in set(given)) == MAX_NAMES - 1
