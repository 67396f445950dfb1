"""A sandbox's rules as a whole: which one applies, and how they are changed and held to others."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from vsock_rpc.internal import matches

from ..errors import NotOffered, SandboxError
from .rules import HTTP_PORT, HTTPS_PORT, MAX_RULES, Rule, parse_without_ca


def merge(rules: Iterable[Rule]) -> list[Rule]:
    """Of two rules for one name and port, the later stays. If both have paths, those add up."""
    kept: dict[tuple[str, int], Rule] = {}
    paths: dict[tuple[str, int], dict[str, None]] = {}
    for rule in rules:
        key = rule.pattern, rule.port
        adds = bool(rule.only and paths.get(key))
        if not adds or rule.route or rule.ca or rule.private:
            kept[key] = rule
        paths[key] = (paths[key] if adds else {}) | dict.fromkeys(rule.only)
    if sum(len(own) or 1 for own in paths.values()) > MAX_RULES:
        raise SandboxError(f"a sandbox takes up to {MAX_RULES} rules, and each only= is one")
    return [rule.with_only(paths[key]) if rule.only else rule for key, rule in kept.items()]


def select(rules: Sequence[Rule], texts: Iterable[str]) -> list[str]:
    """The `name` of each rule that a user who denies `texts` means.

    A bare name stands for its rules on every port, and any other text for the one on its port. With
    `only`, it stands for just those paths.
    """
    selected = []
    for text in texts:
        target = parse_without_ca(text.partition(",ca=")[0])
        own = [rule for rule in rules if rule.pattern == target.pattern]
        is_bare = not set(text) & set(":=,")
        meant = [rule.whole.name for rule in own if is_bare or rule.port == target.port]
        if not meant:
            covering = (rule for rule in rules if matches(rule.pattern, target.pattern))
            wider = next(covering, None) if is_bare else find(rules, target.pattern, target.port)
            raise SandboxError(
                f"no rule is for just {target.name}"
                + (f": {wider.whole.name} allows it" if wider else "")
            )
        selected += [target.name] if target.only else meant
    return selected


def changed(
    rules: Sequence[Rule], add: Sequence[Rule], remove: Sequence[str], offered: Sequence[Rule] = ()
) -> list[Rule]:
    """`remove` has the `name` of each rule that is to go first, or of some of its paths."""
    kept = {rule.whole.name: rule for rule in rules}
    for gone in map(Rule, dict.fromkeys(remove)):
        own = kept.pop(gone.whole.name, None)
        if not own or {*gone.only} - {*own.only}:
            raise SandboxError(f"no rule is for just {gone.name}")
        if gone.only and (left := [path for path in own.only if path not in gone.only]):
            kept[gone.whole.name] = own.with_only(left)
    return _limited(merge([*kept.values(), *add]), offered)


def narrowed(rules: Sequence[Rule], patterns: Iterable[str]) -> list[Rule]:
    """Rules for what `rules` allow of these names and wildcards, and for nothing more."""
    kept = []
    for pattern in patterns:
        for port in sorted({rule.port for rule in rules}):
            if (rule := find(rules, pattern, port)) and rule.port == port:
                kept.append(structs.replace(rule, name=rule.for_just(pattern)))
        kept += [rule for rule in rules if matches(pattern, rule.pattern)]
    return merge(kept)


def within(wanted: Sequence[Rule], offered: Sequence[Rule]) -> list[Rule]:
    """The rules that a client gets. Each takes the route and reach of the offer that covers it."""
    fitted = []
    for rule in wanted:
        own = find(offered, rule.pattern, rule.port)
        is_covered = own and own.port == rule.port and rule.route in (None, own.route)
        if not (own and is_covered and own.covers_paths_of(rule)) or (
            rule.private and own.is_public_only
        ):
            raise NotOffered(f"the server's --allow does not cover the rule {str(rule)[:300]}")
        fitted.append(Rule(rule.name, own.route, rule.ca or own.ca, own.private))
    return _limited(fitted, offered)


def _limited(rules: Sequence[Rule], offered: Sequence[Rule]) -> list[Rule]:
    """Add each offered rule for some paths that a wildcard in `rules` would otherwise widen."""
    limits = []
    for limit in (rule for rule in offered if rule.only):
        found = (find(rules, limit.pattern, port) for port in (limit.port, HTTP_PORT))
        if any(own and own.pattern != limit.pattern for own in found):
            limits.append(limit)
    return merge([*rules, *limits])


def find(rules: Sequence[Rule], name: str, port: int = HTTPS_PORT) -> Rule | None:
    """The rule for a guest's connection. An exact name wins, and then the longest wildcard.

    A rule for port 443 also covers port 80, unless that name or wildcard has one for port 80.
    """
    covering = (port, HTTPS_PORT) if port == HTTP_PORT else (port,)
    return max(
        (rule for rule in rules if matches(rule.pattern, name) and rule.port in covering),
        key=lambda rule: (rule.pattern == name, len(rule.pattern), rule.port == port),
        default=None,
    )


def ports(rules: Iterable[Rule]) -> list[int]:
    """The TCP ports that the guest is to lead to the gateway."""
    return sorted({HTTP_PORT, HTTPS_PORT, *(rule.port for rule in rules)})


def names(rules: Iterable[Rule]) -> list[str]:
    """The names and wildcards, each once, without ports or options."""
    return list(dict.fromkeys(rule.pattern for rule in rules))
