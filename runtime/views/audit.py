"""Where data went, where it was stopped, and who allowed what."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from mobula.policies.levels import Level
from mobula.runtime import records as r
from mobula.runtime.state.run import State
from mobula.runtime.views.result import iso

Verdict = Literal["allowed", "refused", "sealed", "raised", "asked", "approved", "denied", "waived"]

_WAIVERS = {"network": "bash can reach the network", "unconfined": "bash runs with no sandbox"}


class AuditRow(Struct):
    seq: int
    timestamp: str
    session_id: str | None
    agent: str | None
    verdict: Verdict
    classification: Level
    what: str
    remedy: str | None = None  # the setting that would allow what was refused


def audit(entries: Iterable[r.Entry]) -> Iterator[AuditRow]:
    state = State()
    for entry in entries:
        finding = _finding(state, entry)  # before the entry is applied, while its call is still open
        state.apply(entry)
        if finding:
            session = state.sessions.get(entry.session or "")
            verdict, what, remedy = finding
            name = session.name if session else None
            yield AuditRow(entry.seq, iso(entry.timestamp), entry.session, name, verdict, entry.level, what, remedy)


def _finding(state: State, entry: r.Entry) -> tuple[Verdict, str, str | None] | None:
    match record := entry.record:
        case r.RunStarted() | r.RunResumed() if (shell := record.settings.config.policy.shell) in _WAIVERS:
            return (
                "waived",
                f"policy.shell is {shell}: {_WAIVERS[shell]}, so classification is not enforced for it",
                None,
            )
        case r.SessionOpened():
            return "allowed", f"{record.kind} starts with the ceiling {record.grant.ceiling}", None
        case r.ModelRequested():
            return "allowed", f"history to the model {record.model}", None
        case r.ToolCompleted():
            call = f"{record.tool} {state.sessions[str(entry.session)].calls[record.call_id].call.arguments[:200]}"
            if record.remedy:
                return "refused", f"{call}: {record.text[:300]}", record.remedy
            return "allowed", f"{call}{' (failed)' if record.failed else ''}", None
        case r.MailSent():
            sender = state.sessions[record.sender].name if record.sender else "the user or the runtime"
            return "allowed", f"{record.kind} from {sender}", None
        case r.TextStored(sealed=True):
            return "sealed", f"text above its ceiling was replaced by {record.ref}", None
        case r.TaintRaised():
            return "raised", f"taint raised to {entry.level} by {record.cause}", None
        case r.ApprovalRequested():
            return "asked", f"{record.id}: {record.summary[:300]}", None
        case r.ApprovalAnswered():
            return "approved" if record.approved else "denied", f"{record.id}, by {record.by}", None
        case r.TextDeclassified():
            return "waived", f"declassified to {record.to}: {record.text[:300]}", None
        case r.CheckRan():
            return "allowed", f"check {record.command} {'passed' if record.passed else 'failed'}", None
    return None
