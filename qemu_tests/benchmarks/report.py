"""Timing contenders in turn, and keeping the figures."""

import statistics
import time


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def clocked(work):
    return lambda: timed(work)


def p99(samples):
    return statistics.quantiles(samples, n=100, method="inclusive")[98]


class Report:
    def __init__(self):
        self.figures = {}
        self.targets = []

    def race(self, title, contenders, rounds=3, prepare=lambda: None, slow=()):
        """Each returns its seconds. They take turns, so a drift in the machine falls on all.

        Those that are `slow` run in every other round.
        """
        samples = {name: [] for name in contenders}
        for number in range(rounds):
            for name, work in contenders.items():
                if name not in slow or not number % 2:
                    prepare()
                    samples[name].append(work())
        return self.add(title, "s", samples)

    def add(self, title, unit, samples):
        """Returns the medians."""
        print(title)
        rows = self.figures[title] = {}
        for name, values in samples.items():
            median, low, high = statistics.median(values), min(values), max(values)
            rows[name] = {"unit": unit, "median": median, "min": low, "max": high, "n": len(values)}
            print(f"  {name:<40} {median:9.4g} {unit:<3} {low:.4g} to {high:.4g}, n={len(values)}")
        return {name: row["median"] for name, row in rows.items()}

    def target(self, title, value, *, least=None, most=None, chart=False):
        met = value >= least if most is None else value <= most
        row = {"title": title, "value": value, "least": least, "most": most, "met": met}
        self.targets.append(row | {"chart": chart})
        bound = f"at least {least}" if most is None else f"at most {most}"
        print(f"  => {title}: {value:.3g} ({bound}: {'met' if met else 'MISSED'})")
