"""One HTML page that needs no network and runs no script."""

import functools
import textwrap

import jinja2
from markupsafe import Markup

import wedgewatch
from wedgewatch.analyzers.job.job import Job
from wedgewatch.cli.reports import gpu_plots, snapshots, stacks, text, timeline, wait_graph
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict

_MOST_SQUARES = 2048
_MOST_TABLE_ROWS = 512


def render(evidence: Evidence, verdict: Verdict) -> str:
    job = Job(evidence)
    folded = stacks.fold(job, verdict)
    ranks = [line for line in verdict.processes if line.rank is not None]
    by_id = {line.id: line for line in verdict.processes}
    template = _environment().get_template("page.html.j2")
    return template.render(
        verdict=verdict,
        version=wedgewatch.__version__,
        tone=_tone(verdict),
        culprits=[line for line in verdict.processes if line.role == "culprit"],
        squares=ranks if 8 < len(ranks) <= _MOST_SQUARES else [],
        table=sorted(verdict.processes, key=lambda line: line.role != "culprit")[:_MOST_TABLE_ROWS],
        graph=wait_graph.lay_out(wait_graph.fold(verdict)),
        box=(wait_graph.WIDTH, wait_graph.HEIGHT),
        timeline=timeline.build(job, verdict),
        stacks=folded[: stacks.MOST_STACKS],
        more_stacks=len(folded[stacks.MOST_STACKS :]),
        gpus=gpu_plots.build(evidence, verdict),
        plot=gpu_plots,
        snapshots=snapshots.build(job),
        awaited_by=lambda line: text.who((by_id[peer] for peer in line.waits_on if peer in by_id), 4),
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.clean(value) if type(value) is str else value,
    )
    environment.filters.update(who=text.who, prose=_prose, wrapped=_wrapped, tail=_tail)
    return environment


def _tone(verdict: Verdict) -> str:
    return "bad" if verdict.wedged else "unsure" if verdict.verdict == "inconclusive" else "good"


def _prose(line: str) -> Markup:
    """Commands stand between backticks. `format` and `join` escape what they are given."""
    parts = text.clean(line).split("`")
    if len(parts) % 2 == 0:
        return Markup.escape("`".join(parts))
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in enumerate(parts))


def _wrapped(line: str, width: int, most: int) -> list[str]:
    """SVG text doesn't wrap by itself."""
    rows = textwrap.wrap(text.clean(line)[: width * (most + 1)], width)
    return rows if len(rows) <= most else [*rows[: most - 1], " ".join(rows[most - 1 :])[: width - 1] + "…"]


def _tail(line: str, width: int) -> str:
    line = text.clean(line)
    return line if len(line) <= width else "…" + line[1 - width :]
