"""A result as plain HTML, for where no script runs, as on GitHub."""

import html
from collections.abc import Sequence

from mobula.runtime.views.result import Result

_MOST_ROWS = 50
_LONGEST_CELL = 400
_LONGEST_OUTPUT = 2000
_LEFT = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'


def as_html(result: Result) -> str:
    usage = result.usage
    facts = [
        result.classification.value,
        f"model calls: {usage.model_calls:,}",
        f"tokens: {'about ' * usage.estimated}{usage.input_tokens + usage.output_tokens:,}",
        *([f"cost: ${usage.cost_usd:.4f}"] if usage.cost_usd else []),
        f"refusals: {result.refusals}",
    ]
    todos = [(t.id, t.status, t.classification.value, t.reason if t.output is None else t.output) for t in result.todos]
    members = [(m.role, m.status, m.current_taint.value, m.last_output) for m in result.members]
    output = _paragraph(result.output)
    parts = [
        f"<p><b>{result.status}</b> · {' · '.join(facts)}</p>",
        _paragraph(result.reason),
        _table(("todo", "status", "level", "output or reason"), todos),
        _table(("member", "status", "taint", "last output"), members),
        f"<details><summary>Output</summary>{output}</details>" if output and todos else output,
    ]
    # MathJax would turn a model's $\href{…}{…}$ into a link.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(value: object, longest: int) -> str:
    text = "" if value is None else str(value)
    return html.escape(text[:longest] + "…" * (len(text) > longest))


def _paragraph(text: str | None) -> str:
    return f"<p {_LEFT}>{_text(text, _LONGEST_OUTPUT)}</p>" if text else ""


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} {_LEFT}>{_text(cell, _LONGEST_CELL)}</{tag}>" for cell in cells) + "</tr>\n"

    if not rows:
        return ""
    body = "".join(line("td", row) for row in rows[:_MOST_ROWS])
    rest = f"<p>And {len(rows) - _MOST_ROWS:,} more: see <code>to_dataframe()</code>.</p>" * (len(rows) > _MOST_ROWS)
    return f"<table>\n<thead>{line('th', columns)}</thead>\n<tbody>{body}</tbody></table>{rest}"
