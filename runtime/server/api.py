"""What each route under /api does, once it is known who asks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from greenroom.actors.inputs.checks import optional_name
from greenroom.actors.queue.views import PendingInput, pending_inputs
from greenroom.actors.records import Record
from greenroom.providers.data import JSON, freeze
from greenroom.providers.errors import ArgumentError

from ..approvals import looked_at, may_answer
from ..runtime import Runtime
from .access import Authenticate, User, identify
from .body import read_body
from .chats import Chat
from .exact import exact
from .feed import Feed
from .files import Downloads, Links
from .listing import Listing
from .posted import checked_id
from .view import earlier
from .waiting import approvals_page
from .watch import Watch


class Api:
    """A handler returns JSON data, or a response of its own."""

    def __init__(
        self,
        ai: Callable[[], Runtime],
        body_bytes: int,
        options: Mapping[str, Any],
        downloads: Downloads,
    ) -> None:
        self._ai, self._body_bytes, self._options = ai, body_bytes, options
        self._downloads = downloads
        self._watching: Watch | None = None

    async def post(self, request: Request, user: User) -> Response:
        body = await read_body(request, self._body_bytes)
        streams = "respond-async" not in request.headers.get("prefer", "")
        return await self._to_change(request, user, body.get("id")).post(body, streams=streams)

    async def chats(self, request: Request, user: User) -> JSON:
        query = request.query_params
        return await self._listing(user).page(query.get("before"), query.get("offset", "0"))

    async def search(self, request: Request, user: User) -> JSON:
        return await self._listing(user).search(request.query_params.get("q", ""))

    async def history(self, request: Request, user: User) -> JSON:
        chat = self._chat(user, request.path_params["id"])
        return await chat.history(request.query_params.get("before"), _links(request))

    async def earlier(self, request: Request, user: User) -> JSON:
        chat = self._chat(user, request.path_params["id"])
        return await earlier(chat, _links(request), request.query_params.get("before"))

    async def feed(self, authenticate: Authenticate, request: Request, user: User) -> Response:
        async def still_signed_in() -> bool:
            with suppress(HTTPException):
                return (await identify(request, authenticate)).id == user.id
            return False

        chat, ai = self._chat(user, request.path_params["id"]), self._ai()
        if self._watching is None or self._watching.ai is not ai:
            self._watching = Watch(ai)
        return Feed(self._watching, chat, _links(request), self._listing(user), still_signed_in)

    async def file(self, request: Request, user: User) -> Response:
        convo, digest = (
            self._chat(user, request.path_params["id"]).convo,
            request.path_params["digest"],
        )
        read = partial(convo.read_file, request.query_params.get("message", ""), digest)
        return self._downloads.response(user, read)

    async def resume(self, request: Request, user: User) -> Response:
        return await self._chat(user, request.path_params["id"]).resume()

    async def stop(self, request: Request, user: User) -> Response:
        await self._to_change(request, user, request.path_params["id"]).stop()
        return Response(status_code=204)

    async def reset(self, request: Request, user: User) -> Response:
        await self._to_change(request, user, request.path_params["id"]).reset()
        return Response(status_code=204)

    async def delete(self, request: Request, user: User) -> Response:
        await self._to_change(request, user, request.path_params["id"]).convo.delete()
        return Response(status_code=204)

    async def approvals(self, request: Request, user: User) -> JSON:
        async def calls_in(name: str, record: Record) -> list[JSON]:
            edit = await looked_at(services, name, record)
            return [
                _listed(call)
                for call in pending_inputs(edit)
                if await may_answer(services, edit.stored, call, user.id)
            ]

        services, accounts = self._ai()._services, _accounts_of(user)
        if len(accounts) > 1:
            return {"approvals": [], "next": None}
        after = optional_name(request.query_params.get("after") or None, "after")
        return await approvals_page(self._ai(), min(accounts, default=None), after, calls_in)

    async def decide(self, request: Request, user: User) -> Response:
        """Answer a call as a third party. Its turn is someone else's, so none of it is shown."""
        body = await read_body(request, self._body_bytes)
        match body:
            case {"conversationId": str(name), "callId": str(call_id), "approved": bool(approved)}:
                pass
            case _:
                raise ArgumentError('The body must have "conversationId", "callId" and "approved".')
        gone = HTTPException(404, "No such call waits for this user's approval.")
        for call in await self._to_answer(user, name):
            is_named = (call.conversation_id, call.call_id) == (name, call_id)
            if is_named and body.get("turnId") in (None, call.turn_id):
                break
        else:
            raise gone
        # A later call can have the same id, so the answer is tied to a state that has this one.
        state = await self._ai().conversation(name).state(files=False)
        if call not in state.pending_inputs:
            raise gone
        convo, args = self._ai().conversation(name)._having_seen(state.revision), body.get("args")
        if approved:
            # The listed arguments are no edit, which would pass through the middleware again.
            as_listed = exact(freeze(args, "The arguments")) == exact(call.args)
            await convo.approve(call_id, by=user.id, args=None if as_listed else args)
        else:
            await convo.reject_tool_call(call_id, body.get("reason"), by=user.id)
        return Response(status_code=204)

    async def me(self, request: Request, user: User) -> JSON:
        return {"id": user.id, "operator": user.operator}

    @property
    def ready(self) -> bool:
        return any(provider.ready for provider in self._ai().providers)

    async def _to_answer(self, user: User, prefix: str) -> list[PendingInput]:
        accounts = _accounts_of(user)
        if len(accounts) > 1:
            return []
        limit = {"account": accounts.pop()} if accounts else {}
        return await self._ai().pending_inputs(approver=user.id, prefix=prefix, **limit)

    def _chat(self, user: User, chat_id: object) -> Chat:
        chat_id = checked_id(chat_id, "A chat's id")
        if "/" in chat_id:
            raise ArgumentError("A chat's id is part of its routes, so it cannot hold a slash.")
        convo = self._ai().conversation(user.conversation_id(chat_id), **self._options_of(user))
        return Chat(convo, user)

    def _to_change(self, request: Request, user: User, chat_id: object) -> Chat:
        return self._chat(user, chat_id).having_seen(request.query_params.get("version"))

    def _listing(self, user: User) -> Listing:
        return Listing(self._ai(), user.conversation_id(""))

    def _options_of(self, user: User) -> dict[str, Any]:
        return {**self._options, **user.options, "user_id": user.id}


def _accounts_of(user: User) -> set[str]:
    """An account in a user's options or rights hides all others' calls, whatever `by` says."""
    named = user.options.get("account"), user.rights.account if user.rights else None
    return set(filter(None, named))


def _listed(call: PendingInput) -> JSON:
    return {
        "conversationId": call.conversation_id,
        "turnId": call.turn_id,
        "callId": call.call_id,
        "name": call.name,
        "args": call.args,
        "userId": call.user_id,
    }


def _links(request: Request) -> Links:
    return Links(request.scope.get("root_path", ""), request.path_params["id"])
