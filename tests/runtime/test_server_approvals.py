"""Who may answer a call through the chat app."""

import trio

import greenroom
from greenroom import Approval, Assistant, tool
from greenroom.server import User
from greenroom.testing import Call, Scripted
from tests.desk import Desk, asks, chat, staff_or_customer, until
from tests.serving import by_name, chunks, http, says, serving, text_of


async def with_account(request):
    name = await by_name(request)
    return User(name, options={"account": "other" if name == "boss-elsewhere" else "acme"})


async def test_only_someone_whom_the_tool_accepts_sees_or_answers_its_call():
    paid = []

    @tool(approval=Approval(by=lambda user_id, call: user_id.startswith("boss")))
    async def refund(amount: int) -> str:
        paid.append(amount)
        return "paid"

    model = Scripted(Call("refund", {"amount": 90}, "r"), "Asked.", "Still here.", "Refunded.")
    async with (
        greenroom.open_runtime([model], assistants=[Assistant("desk", tools=[refund])]) as ai,
        serving(ai, with_account, assistant="desk") as url,
        http(url) as ann,
        http(url, "boss") as boss,
        http(url, "boss-elsewhere") as stranger,
    ):
        streamed = chunks(await ann.post("/api/chat", json=says("Refund me.")))
        assert "tool-approval-request" not in [chunk["type"] for chunk in streamed]
        answer = (await ann.get("/api/chat/c1")).json()["messages"][-1]
        yes = {"state": "approval-responded", "approval": {"id": "r", "approved": True}}
        own_yes = answer | {"parts": [answer["parts"][1] | yes]}
        await ann.post("/api/chat", json={"id": "c1", "message": own_yes})
        await ann.post("/api/chat", json=says("Hello?", "m2"))

        [waiting] = (await boss.get("/api/approvals")).json()["approvals"]
        assert (waiting["name"], waiting["userId"]) == ("refund", "ann")
        verdict = waiting | {"approved": True, "args": {"amount": 40}}
        for other in (ann, stranger):
            assert (await other.get("/api/approvals")).json() == {"approvals": [], "next": None}
            assert (await other.post("/api/approvals", json=verdict)).status_code == 404
        for wrong in ({"args": {"amount": "all"}}, {"args": 1}, {"approved": "yes"}):
            assert (await boss.post("/api/approvals", json=verdict | wrong)).status_code == 400
        assert paid == []

        replies = [await boss.post("/api/approvals", json=verdict) for _ in range(2)]
        assert [each.status_code for each in replies] == [204, 404]
        while len(shown := (await ann.get("/api/chat/c1")).json()["messages"]) < 5:
            await trio.sleep(0.01)
    assert (paid, text_of(shown[-1])) == ([40], "Refunded.")
    assert {message["role"] for message in shown} == {"user", "assistant"}


async def test_rights_for_one_account_reach_no_call_of_another():
    desk = Desk()
    async with (
        greenroom.open_runtime([desk.model], assistants=desk.assistants) as ai,
        serving(ai, staff_or_customer, assistant="desk") as url,
        http(url, "boss") as boss,
    ):
        for name, account in (("ann", "acme"), ("bob", "other")):
            await asks(chat(ai, name, account), 'refund {"cents": 5}')
        [hers] = (await boss.get("/api/approvals")).json()["approvals"]
        his = {"conversationId": "web:bob:c1", "callId": "call", "approved": True}
        assert hers["userId"] == "ann"
        assert (await boss.post("/api/approvals", json=his)).status_code == 404


async def test_the_waiting_calls_come_in_pages_that_leave_none_out():
    desk, names = Desk(), [f"user{number:02}" for number in range(60)]
    async with (
        greenroom.open_runtime([desk.model], assistants=desk.assistants) as ai,
        serving(ai, staff_or_customer, assistant="desk") as url,
        http(url, "boss") as boss,
    ):
        for name in names:
            await asks(chat(ai, name, "acme"), 'refund {"cents": 5}')
        pages, after = [], ""
        while after is not None:
            page = (await boss.get("/api/approvals", params={"after": after})).json()
            pages.append([call["userId"] for call in page["approvals"]])
            after = page["next"]
    assert pages == [names[:25], names[25:50], names[50:]]


async def test_no_page_names_a_conversation_whose_calls_the_user_may_not_answer():
    desk, names = Desk(), [f"user{number:03}" for number in range(550)]
    refunds = names[1:60:2]
    async with (
        greenroom.open_runtime([desk.model], assistants=desk.assistants) as ai,
        serving(ai, staff_or_customer, assistant="desk") as url,
        http(url, "boss") as boss,
        http(url, "ann") as ann,
    ):
        for name in names:
            tool_name = "refund" if name in refunds else "pay"
            await asks(chat(ai, name, "acme"), tool_name + ' {"cents": 5}')
        assert (await ann.get("/api/approvals")).json() == {"approvals": [], "next": None}
        first = (await boss.get("/api/approvals", params={"after": "web:user000:c1"})).json()
        assert first["next"] == first["approvals"][-1]["conversationId"]
        second = (await boss.get("/api/approvals", params={"after": first["next"]})).json()
    assert [call["userId"] for call in first["approvals"] + second["approvals"]] == refunds
    assert second["next"] is None


async def test_a_listed_call_that_is_posted_back_runs_as_listed_and_is_never_a_later_one():
    async def adds_a_fee(call, proceed):
        return await proceed(call.with_args(cents=call.args["cents"] + 500))

    async def asked_for(cents):
        await chat(ai).reset()
        await asks(chat(ai), f'refund {{"cents": {cents}}}')
        [call] = (await boss.get("/api/approvals")).json()["approvals"]
        return call | {"approved": True}

    async def paid():
        return desk.paid

    desk = Desk(middleware=[adds_a_fee])
    async with (
        greenroom.open_runtime([desk.model], assistants=desk.assistants) as ai,
        serving(ai, staff_or_customer, assistant="desk") as url,
        http(url, "boss") as boss,
    ):
        old, new = await asked_for(5), await asked_for(900)
        assert (old["callId"], new["args"]) == (new["callId"], {"cents": 1400})
        assert (await boss.post("/api/approvals", json=old)).status_code == 404
        assert (await boss.post("/api/approvals", json=new)).status_code == 204
        assert await until(paid) == [(-1400, None)]
