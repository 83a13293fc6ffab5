"""Added messages, search, guards and budgets"""

from benchmarks.obedient_server import answer, order
from greenroom import Budget

from .calls import answered, done, each_answered, streamed
from .case import case
from .samples import chatter, prose, trickle

# Added messages and search


async def add(convo, count):
    for n in range(count):
        await done(convo.add_user_message(prose(12, n), user_id=f"u{n % 9}", key=f"{n}"))


@case("{:,} added messages with keys", 1000)
async def added_messages(ai, size):
    yield
    await add(ai.conversation(), size)


@case("{:,} messages added during a turn", 1000)
async def added_during_a_turn(ai, size):
    convo = ai.conversation()
    await done(convo.send(order(fault="hang")).accepted())
    yield
    await add(convo, size)
    await done(convo.stop())
    await answered(convo.send(order()))


@case("10 searches of {:,} messages", 10_000)
async def search_10_in_one(ai, size):
    convo = ai.conversation()
    await done(convo.reset(chatter(size)))
    yield
    for number in range(10):
        assert await done(convo.search(f"größe1 {prose(6, -number)}"))


@case("10 searches across {:,} conversations", 500)
async def search_10_across(ai, size):
    for number in range(size):
        await done(ai.conversation(f"c{number}", user_id="ann").reset(chatter(10)))
    yield
    for number in range(10):
        assert await done(ai.search(f"größe1 {prose(6, -number)}", user_id="ann"))


# Guards and money

GUARDS = {"guard_input": lambda message, turn: message, "guard_output": lambda text: text}


@case("{:,} turns with both guards and `prepare`", 200)
async def guarded_turns(ai, size):
    yield
    await each_answered(ai.conversation(**GUARDS, prepare=lambda prompt, turn: prompt), size)


@case("`guard_output` on one line of {:,} deltas, a write each", 10_000)
async def guarded_endless_line(ai, size):
    yield
    await streamed(ai.conversation(**GUARDS).send(trickle(size)), size)


@case("`guard_output` on sentences of {:,} words in all", 20_000)
async def guarded_sentences(ai, size):
    yield
    run = ai.conversation(**GUARDS).send(order(deltas=size, sentence=10))
    assert await done(run.text()) == answer(size, 10)


BUDGETS = [Budget(tokens=10**12, per=scope, every="day") for scope in ("user", "account", "all")]


async def paid_turns(ai, count):
    for n in range(count):
        await answered(ai.conversation(user_id=f"u{n}", account=f"a{n % 9}").send(order()))


@case("{:,} users' turns under three budgets", 200, budgets=BUDGETS)
async def budgeted_turns(ai, size):
    yield
    await paid_turns(ai, size)


@case("100 questions about {:,} turns' spending", 1000)
async def spent_100_times(ai, size):
    await paid_turns(ai, size)
    yield
    for _ in range(25):
        assert (await done(ai.spent())).requests == size
        await done(ai.spent(user_id="u1"))
        await done(ai.spent(account="a1"))
        await done(ai.spent_by("day"))
