"""The calls that wait for approval, and answering them.

A call whose tool has a `by` is answered by whomever that accepts, and no right overrules it. Any
other waits for its sender, in whose place the right `approve` lets someone answer.
"""

import math

from attrs import frozen
from starlette.exceptions import HTTPException
from starlette.responses import Response

from greenroom.actors.inputs.checks import checked_data
from greenroom.actors.queue import views
from greenroom.actors.queue.background import key_of
from greenroom.actors.queue.edit import Stored
from greenroom.actors.records import Record, Verdict
from greenroom.providers.data import JSON
from greenroom.providers.errors import ArgumentError

from ...approvals import looked_at, may_answer, rejection
from ..exact import exact
from ..waiting import approvals_page
from .arguments import typed_arguments
from .visit import Visit

_MOST_LOOKED_AT = 500


@frozen
class Waiting:
    stored: Stored
    call: views.PendingInput
    answerable: bool

    def card(self) -> JSON:
        call, record = self.call, self.stored.record
        asked_at, expires_at = self._times()
        return {
            "conversationId": call.conversation_id,
            "turnId": call.turn_id,
            "callId": call.call_id,
            "name": call.name,
            "shown": exact(call.args),
            "userId": call.user_id or record.user_id,
            "account": record.account,
            "thirdParty": call.background,
            "answerable": self.answerable,
            "askedAt": asked_at,
            "expiresAt": expires_at,
        }

    def _times(self) -> tuple[int | None, int | None]:
        if self.call.background:
            task = self.stored.tasks[key_of(self.call.call_id)]
            return task.payload["since"], task.due_at
        pending = (each for turn in self.stored.record.queue for each in turn.pending)
        found = next(each for each in pending if each.call_id == self.call.call_id)
        return found.asked_at, found.expires_at


async def listed(visit: Visit) -> JSON:
    async def cards(name: str, record: Record) -> list[JSON]:
        return [each.card() for each in await waiting_in(visit, name, record)]

    after, most = visit.query("after"), _MOST_LOOKED_AT if visit.may("read") else math.inf
    return await approvals_page(visit.ai, visit.account, after, cards, most_looked_at=most)


async def waiting_in(visit: Visit, conversation_id: str, record: Record) -> list[Waiting]:
    """Those that the user may answer, or may at least read."""
    services, user, found = visit.services, visit.user, []
    edit = await visit.run(looked_at, services, conversation_id, record)
    theirs = (user.options.get("account") or None) in (None, record.account)
    for call in views.pending_inputs(edit):
        if call.background:
            may = theirs and await visit.run(may_answer, services, edit.stored, call, user.id)
        else:
            may = visit.may("approve")
        if call.approval and (may or visit.may("read")):
            found.append(Waiting(edit.stored, call, may))
    return found


async def decide(visit: Visit) -> Response:
    """The body repeats what the card showed, so that no other call is answered in its place."""
    match body := await visit.body():
        case {"turnId": str(turn), "callId": str(call), "shown": str(shown), "approved": bool()}:
            name = body.get("conversationId")
        case _:
            raise ArgumentError(
                'The body must have a card\'s "conversationId", "turnId", "callId" and "shown", '
                'and "approved".'
            )
    waiting = await _find(visit, name, turn, call)
    if shown != exact(waiting.call.args):
        raise HTTPException(409, "The arguments have changed since you saw them: look again.")
    verdict, value = _verdict(visit, body, shown)
    # The app's options only judge the answer. A turn must never be carried on with them alone,
    # since it would lack its sender's own.
    judge = visit.ai.conversation(name, **visit.site.options)._options
    convo = visit.ai.conversation(name)._having_seen(waiting.stored.record.revision)
    await visit.run(convo._answer, call, verdict, value, visit.user.id, stands_in=True, judge=judge)
    return Response(status_code=204)


async def _find(visit: Visit, name: JSON, turn_id: str, call_id: str) -> Waiting:
    gone = HTTPException(404, "This call no longer waits for you: it was answered, or it ended.")
    try:
        record = (await visit.load(name)).record
    except HTTPException:
        raise gone from None  # One who may not read is not told which conversations exist.
    for each in await waiting_in(visit, name, record):
        if each.answerable and (each.call.turn_id, each.call.call_id) == (turn_id, call_id):
            return each
    raise gone


def _verdict(visit: Visit, body: dict[str, JSON], shown: str) -> tuple[Verdict, JSON]:
    limits, typed = visit.services.limits, body.get("args")
    if not body["approved"]:
        return "rejected", rejection(body.get("reason"), limits)
    if not isinstance(typed, str | None):
        raise ArgumentError('"args" must be JSON text, so that no number is rounded on its way.')
    if typed in (None, shown) or exact(args := typed_arguments(typed)) == shown:
        return "approved", None
    return "approved", checked_data(args, "The arguments", limits)
