"""The console's routes. `test_server_access.py` has who may call which."""

from contextlib import asynccontextmanager

import pytest
import trio

import greenroom
from greenroom import ArgumentError, Assistant, Limits, ProviderError
from greenroom.server import Rights, User
from greenroom.stores import MemoryStore
from greenroom.testing import Scripted
from tests.desk import Desk, asks, chat, staff_or_customer, until
from tests.serving import http, serve_command, serving


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def shared(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return MemoryStore() if request.param == "memory" else f"sqlite:///{tmp_path}/chats.db"


@asynccontextmanager
async def console(ai, user="root", **options):
    async with serving(ai, staff_or_customer, **options) as url, http(url, user) as client:
        client.url = url
        yield client


@asynccontextmanager
async def at_desk(desk, user="root", **runtime):
    async with (
        greenroom.open_runtime([desk.model], assistants=desk.assistants, **runtime) as ai,
        console(ai, user, assistant="desk") as client,
    ):
        yield ai, client


async def get(client, screen, **params):
    response = await client.get(f"/api/console/{screen}".rstrip("/"), params=params)
    assert response.status_code == 200, response.text
    return response.json()


async def cards(client):
    return (await get(client, "approvals"))["approvals"]


async def decide(client, card, approved=True, **more):
    return await client.post("/api/console/approvals", json=card | {"approved": approved} | more)


async def test_it_shows_and_answers_what_goes_on_in_another_process(shared):
    async def unreachable(delivery):
        raise OSError

    desk = Desk(deliver=unreachable)
    main = Scripted(ProviderError("Key sk-1, for PRIVATE, is wrong.", status=401), id="main")
    options = {"assistants": desk.assistants, "store": shared, "limits": Limits(drain=0)}
    async with (
        greenroom.open_runtime([main, desk.model], **options) as worker,
        greenroom.open_runtime([Scripted(id="main"), desk.model], **options) as ai,
        console(ai) as root,
    ):
        await chat(worker, "bob").send("Hello").result()
        await chat(worker, "bob").schedule("Ask again.", key="nudge", cron="0 9 1 1 *")
        await asks(chat(worker), 'pay {"cents": 5}')

        async def alarmed():
            counts = (await get(root, ""))["counts"]
            return counts["failingProviders"] and counts["failingDeliveries"] and counts["waiting"]

        await until(alarmed)
        failing, fine = (await get(root, "providers"))["providers"]
        assert (failing["id"], failing["failing"], fine["failing"]) == ("main", True, False)
        assert failing["trouble"]["reason"] == "The key was refused (HTTP 401)"
        [turn] = (await get(root, "turns", concern="retried"))["turns"]
        assert (turn["conversationId"], turn["provider"]) == ("web:bob:c1", "scripted")
        assert turn["errors"] == [["main", "Key sk-1, for PRIVATE, is wrong."]]
        owed = await get(root, "owed")
        assert {each["by"] for each in owed["deliveries"]["first"]} == {"desk"}
        assert [(t["key"], t["text"]) for t in owed["timers"]["first"]] == [("nudge", "Ask again.")]
        listed = (await get(root, "conversations"))["conversations"]
        assert {(each["title"], each["state"]) for each in listed} == {
            ("Hello", "idle"),
            ('pay {"cents": 5}', "waiting"),
        }
        spend = await get(root, "spend", user="bob")
        spent = await ai.spent(user_id="bob")
        assert (float(spend["total"]["usd"]), len(spend["days"])) == (float(spent.cost), 30)
        for by, name in (("account", "acme"), ("user", "bob")):
            top = (await get(root, "spend", user="bob", by=by))["top"]
            assert top == [{"name": name} | spend["total"]]

        [card] = await cards(root)
        assert (await decide(root, card, args='{"cents": 4}')).status_code == 204
        result = await (await chat(ai).attach()).result()
        [call] = [part for part in result.message.parts if part.type == "tool-call"]
        assert (desk.paid, call.approved_by) == ([(4, None)], "root")


async def test_a_failure_is_over_when_the_provider_answers_or_its_process_is_gone():
    store, down = MemoryStore(), ProviderError("No.", status=401)
    async with (
        greenroom.open_runtime([Scripted(id="main")], store=store) as ai,
        console(ai) as root,
    ):

        async def troubled():
            found = (await get(root, "providers"))["providers"]
            return [
                (each["id"], each["listed"], each["failing"]) for each in found if each["trouble"]
            ]

        providers = [Scripted(down, id="main"), Scripted(id="standby")]
        async with greenroom.open_runtime(providers, store=store) as other:
            await other.chat("Hi").result()
            assert await until(troubled) == [("main", True, True)]
        assert await troubled() == [("main", True, False)]

        tenants = ai.conversation(provider=Scripted(down, "Fine.", id="own"))
        with pytest.raises(ProviderError):
            await tenants.send("Hi").result()
        assert (await troubled())[1] == ("own", False, True)
        assert (await get(root, ""))["counts"]["failingProviders"] == 0
        await tenants.send("Hi").result()
        assert (await troubled())[1] == ("own", False, False)


async def test_no_right_overrules_a_tools_own_approvers():
    desk = Desk()
    async with at_desk(desk, "sam") as (ai, sam), http(sam.url, "boss") as boss:
        await asks(chat(ai, "bob"), 'pay {"cents": 5}')
        await asks(chat(ai), 'refund {"cents": 90}')
        refund, pay = await cards(sam)
        assert (refund["answerable"], pay["answerable"]) == (False, True)
        assert await cards(boss) == [refund | {"answerable": True}]
        assert (await decide(sam, refund)).status_code == 404
        assert (await decide(boss, pay)).status_code == 404
        assert (await decide(boss, refund, False, reason="Too late.")).status_code == 204
        assert (await decide(boss, refund)).status_code == 404

        async def told():
            return [m for m in await chat(ai).transcript() if "rejected: Too late." in m.text]

        await until(told)
    assert desk.paid == []


async def test_an_answer_to_a_card_never_reaches_a_later_call_with_its_id():
    desk = Desk()
    async with at_desk(desk) as (ai, root):
        await asks(chat(ai), 'pay {"cents": 5}')
        [old] = await cards(root)
        await chat(ai).reset()
        await asks(chat(ai), 'pay {"cents": 5000}')
        [new] = await cards(root)
        assert old["callId"] == new["callId"]
        assert (await decide(root, old)).status_code == 404
        assert (await decide(root, new | {"shown": old["shown"]})).status_code == 409
        assert await cards(root) == [new]


async def test_edited_arguments_that_could_be_misread_are_refused_with_the_cause():
    wrong = {
        '{"cents": 1,}': "line 1, column 1",
        '{"cents": 1, "cents": 900}': '"cents" twice',
        '{"cents": 1, "note": NaN}': "NaN",
        '{"cents": 1, "note": 1e999}': "inf",
        '{"cents": 1, "note": 12345678901234567890.5}': "1.2345678901234567e+19",
        '{"cents": 1, "note": "a\u202eb"}': "\\u202e",
        '{"cents": "all"}': "cents",
        '{"cents": ' + "9" * 5000 + "}": "too long",
        "[" * 100_000: "too deep",
        "[1]": "object",
        "": "not JSON",
    }
    desk = Desk()
    async with at_desk(desk) as (ai, root):
        await asks(chat(ai), 'pay {"cents": 5}')
        [card] = await cards(root)
        for text, cause in wrong.items():
            response = await decide(root, card, args=text)
            assert response.status_code == 400 and cause in response.text, response.text
        for more in ({"args": {"cents": 1}}, {"approved": "yes"}, {"conversationId": 1}):
            assert (await decide(root, card, **more)).status_code == 400
        assert (await decide(root, card, False, reason=1)).status_code == 400
        assert (await cards(root), desk.paid) == ([card], [])


async def test_with_no_assistant_the_apps_tools_check_an_edit_and_the_senders_deps_run_it():
    got = []

    @greenroom.tool(approval=True)
    async def pay(ctx: greenroom.ToolContext, cents: int) -> str:
        got.append((cents, ctx.deps))
        return "Paid."

    store, model = MemoryStore(), Desk().model
    async with (
        greenroom.open_runtime([model], store=store) as ai,
        console(ai, tools=[pay]) as root,
    ):
        async with greenroom.open_runtime([model], store=store, limits=Limits(drain=0)) as other:
            for name in ("ann", "bob"):
                convo = other.conversation(name, user_id=name, tools=[pay], deps=name)
                await asks(convo, 'pay {"cents": 5}')
            anns, bobs = await cards(root)
            assert (await decide(root, anns, args='{"cents": "x"}')).status_code == 400
            assert (await decide(root, anns, args='{"cents": 4}')).status_code == 204
            await (await other.conversation("ann").attach()).result()
        assert (await decide(root, bobs)).status_code in (400, 404)
    assert got == [(4, "ann")]


async def test_every_waiting_call_and_conversation_is_on_one_page_of_its_list():
    desk, names = Desk(), [f"user{number:02}" for number in range(62)]
    async with at_desk(desk) as (ai, root):
        for name in names:
            await asks(chat(ai, name), 'pay {"cents": 5}')
        for screen, place in (("approvals", "after"), ("conversations", "before")):
            pages = [await get(root, screen)]
            while pages[-1]["next"]:
                pages.append(await get(root, screen, **{place: pages[-1]["next"]}))
            assert len(pages) == 3
            assert sorted(each["userId"] for page in pages for each in page[screen]) == names


async def test_a_page_names_no_conversation_to_one_who_may_not_read_it():
    desk = Desk()
    async with at_desk(desk, "accountant") as (ai, client):
        for number in range(510):
            await asks(chat(ai, f"user{number:03}"), 'pay {"cents": 5}')
        assert await get(client, "approvals") == {"approvals": [], "next": None}


async def test_taking_over_replying_and_handing_back_need_the_version_that_was_seen():
    desk = Desk()
    async with at_desk(desk) as (ai, root), http(root.url, "sam") as sam:
        convo = chat(ai)
        await convo.send("Hello").result()

        async def seen():
            found = await get(root, "conversation", id=convo.id)
            return {"id": convo.id, "version": found["version"]}

        async def post(client, route, body, **more):
            return (await client.post(f"/api/console/{route}", json=body | more)).status_code

        before = await seen()
        assert await post(root, "reply", before, text="Too soon") == 409
        assert await post(root, "take-over", {"id": convo.id}) == 400
        assert await post(root, "take-over", before, seconds="long") == 400
        assert await post(root, "take-over", before, seconds=-1) == 400
        assert await post(root, "take-over", before | {"id": "none"}) == 404
        assert await post(sam, "take-over", before, seconds=3600) == 204
        assert await post(root, "take-over", before) == 409
        assert await post(root, "reply", await seen(), text="Not mine") == 409
        [taken] = (await get(root, "conversations"))["takenOver"]
        assert (taken["id"], taken["by"]) == (convo.id, "sam")

        before = await seen()
        await convo.send("Anyone?").result()
        assert await post(sam, "reply", before, text="Unaware") == 409
        assert await post(sam, "hand-back", before) == 409
        before = await seen()
        assert [await post(sam, "reply", before, text="Sam here.") for _ in "12"] == [204, 409]
        assert await post(sam, "hand-back", await seen()) == 204
        await convo.send("Thanks").result()
        shown = (await get(root, "conversation", id=convo.id))["messages"]
        assert [(each["from"], each["text"]) for each in shown[3:]] == [
            ("sam", "Sam here."),
            ("ann", "Thanks"),
            (None, "You said: Thanks"),
        ]
        assert await ai.list_conversations(prefix="none") == []


async def test_a_conversation_is_read_in_pages_with_its_events_and_files():
    desk = Desk()
    async with at_desk(desk, "reader") as (ai, reader):
        convo = ai.conversation("a/b?c#d é", assistant="desk")
        await convo.add_system_message("Be brief.")
        await convo.send("First", files=[greenroom.File(b"Inside", filename="a.txt")]).result()
        for number in range(20):
            await convo.notify(str(number)).result()
        latest = await get(reader, "conversation", id=convo.id)
        first = await get(reader, "conversation", id=convo.id, before=latest["messages"][0]["id"])
        whole = first["messages"] + latest["messages"]
        assert (latest["more"], first["more"]) == (True, False)
        assert [each["id"] for each in whole] == [m.id for m in await convo.transcript()][1:]
        [link] = [part["url"] for part in whole[0]["parts"] if part["type"] == "file"]
        assert (await reader.get(link)).text == "Inside"


async def test_a_wrong_query_is_refused_by_name():
    async with at_desk(Desk()) as (_, root):
        for screen, name in [
            ("turns", "concern"),
            ("turns", "order"),
            ("spend", "days"),
            ("spend", "by"),
            ("conversations", "before"),
        ]:
            response = await root.get(f"/api/console/{screen}", params={name: "9" * 30})
            assert response.status_code == 400 and name in response.text
        for screen in ("conversation", "file"):
            assert (await root.get(f"/api/console/{screen}")).status_code == 400


def test_rights_are_granted_by_name_and_a_missing_account_grants_none():
    for wrong in (
        lambda: Rights("write"),
        lambda: Rights(["read"]),
        lambda: Rights("take_over"),
        lambda: Rights("read", account=None),
        lambda: Rights("read", account=""),
        lambda: User("ann", rights={"read"}),
    ):
        with pytest.raises(ArgumentError):
            wrong()


async def test_the_console_can_be_served_without_the_chat_page():
    async with greenroom.open_runtime([Scripted()], assistants=[Assistant("desk")]) as ai:
        for options, found in (
            ({}, [200, 200, 200]),
            ({"page": False}, [404, 404, 404]),
            ({"page": False, "console": True}, [404, 200, 200]),
            ({"console": False}, [200, 404, 200]),
        ):
            async with console(ai, **options) as root:
                paths = ("/", "/console", "/page/base.css")
                assert [(await root.get(path)).status_code for path in paths] == found


def test_the_holder_of_the_token_has_every_right(tmp_path):
    async def rights(url):
        async with http(url, "secret") as holder:
            return await get(holder, "")

    store = f"--store=sqlite:///{tmp_path}/chats.db"
    with serve_command("tests.shop:options", store, GREENROOM_TOKEN="secret") as server:
        found = trio.run(rights, server.url)
    assert found["rights"] == ["approve", "read", "spend", "take_over"]
    assert (found["operator"], found["account"]) == (True, None)
