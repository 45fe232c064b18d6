"""The forms in which stored contests are shown: beside a peer, as a series, and as parts turned on in turn."""

import re

from benches.report.charts import Bars, Lines
from benches.report.markdown import NOTHING, caption, number, table, times

FAILED = "failed"


def speed(row, peer):
    """The ratio of the medians, then the least and the greatest ratio within one round."""
    rounds = [theirs / ours for ours, theirs in zip(row.samples, peer.samples, strict=True)]
    return peer.median / row.median, min(rounds), max(rounds)


def speed_cell(row, peer):
    if peer is None or peer is row or peer.error or row.error:
        return ""
    ratio, low, high = speed(row, peer)
    return f"**{times(ratio)}** ({number(low)} to {number(high)})"


def rate(row, unit):
    """Work that is counted in whole calls is shown by its time."""
    if row.error:
        return FAILED
    return f"{number(1e3 / row.rate)} ms" if unit == "loads" else f"{number(row.rate)} {unit}/s"


def seconds(row):
    return FAILED if row.error else f"{number(row.median)} s"


def memory(row):
    return f"{row.peak_bytes / 2**20:,.0f} MiB" if row and row.peak_bytes else ""


def title(contest):
    """The workload, less what the table's other columns or its section say."""
    work, _, labels = contest.workload.removeprefix("tokenizer, ").removesuffix(")").partition(" (")
    peer = contest.rows[0].name.split(",")[0]
    kept = [label.removeprefix(peer).strip() for label in labels.split(", ") if not re.match("by |contrib", label)]
    return ", ".join(filter(None, [work, *kept]))


def beside_peers(results, *sources):
    """A table and its caption. Each source is a result's name and a pattern for its workloads."""
    lines = [line for name, pattern in sources for c in results.contests(name, pattern) for line in peer_lines(c)]
    yield peer_table(lines)
    yield caption(results, *(name for name, _ in sources))


def peer_lines(contest, work=None):
    peer, failed = contest.peer, [row.name for row in contest.rows if row.error and row not in contest.ours]
    names = "; ".join(([peer.name] if peer else []) + [f"{name}: {FAILED}" for name in failed])
    first = [work or title(contest), names, rate(peer, contest.unit) if peer else "", memory(peer)]
    for row in contest.ours:
        variant = row.name.removeprefix("gpt2rt").strip(", ")
        yield [*first, variant, rate(row, contest.unit), memory(row), speed_cell(row, peer)]
        first = [""] * len(first)


def peer_table(lines):
    header = ["Work", "Peer", "Its speed", "Its memory", "gpt2rt as", "Our speed", "Our memory", "Ratio"]
    return table(header, lines, "<<>><>>>")


def series(heading, x_label, points):
    """A panel of rates from (x, contest) pairs, or None if there are none."""
    ours, peers = {}, {}
    for x, contest in points:
        for row in contest.rows:
            if not row.error:
                (ours if row in contest.ours else peers).setdefault(row.name, []).append((x, row.rate))
    return Lines(heading, x_label, "tokens/s", ours, peers) if ours else None


def in_steps(results, name):
    """A table for each workload whose contenders build on one another, and a caption."""
    if not (measured := results.contests(name)):
        yield NOTHING
    for contest in measured:
        first, *others = contest.rows
        lines = [[first.name, rate(first, contest.unit), "", ""]]
        for before, row in zip(contest.rows, others, strict=False):
            step = speed_cell(row, before) if len(others) > 1 else ""
            lines.append([row.name, rate(row, contest.unit), step, speed_cell(row, first)])
        yield table([title(contest), "Speed", "Over the row above", "Over the first row"], lines, "<>>>")
    yield caption(results, name)


def steps_panel(contest):
    first, *others = contest.rows
    bars = [(row.name, *speed(row, first)) for row in others if not row.error and not first.error]
    return Bars(f"{title(contest)}: speed over {first.name}", bars) if bars else None
