"""A shop's assistant, mounted in FastAPI.

    pip install fastapi ".[server]"
    GREENROOM_MODEL=anthropic:MODEL SHOP_TOKENS=ann:a-long-secret uvicorn examples.fastapi_app:app

The page is at http://127.0.0.1:8000/assistant/, and `useChat` goes to /assistant/api/chat.
"""

import logging
import os
import secrets
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request

from greenroom import ToolContext, tool
from greenroom.aio import open_runtime
from greenroom.server import User, chat_app

# These two stand for your own sessions and database.
TOKENS = dict(pair.split(":", 1) for pair in os.environ["SHOP_TOKENS"].split(","))
ORDERS = {"ann": {1042: "2 stoneware mugs"}}


async def list_orders(ctx: ToolContext) -> list[str]:
    """The customer's open orders."""
    return [f"{number}: {items}" for number, items in ctx.deps.items()]


@tool(approval=True)
async def cancel_order(number: int, ctx: ToolContext) -> str:
    """Cancel an order."""
    return "cancelled" if ctx.deps.pop(number, None) else "no such order"


async def authenticate(request: Request) -> User | None:
    shown = request.headers.get("authorization", "").removeprefix("Bearer ")
    for name, token in TOKENS.items():
        if secrets.compare_digest(shown.encode(), token.encode()):
            return User(name, context={"customer": name}, options={"deps": ORDERS.get(name, {})})
    return None


@asynccontextmanager
async def lifespan(app: FastAPI):
    logging.basicConfig()
    async with open_runtime(store=os.environ.get("SHOP_STORE", "sqlite:///shop.db")) as ai:
        app.state.ai = ai
        yield


app = FastAPI(lifespan=lifespan)
app.mount(
    "/assistant",
    chat_app(
        lambda: app.state.ai,
        authenticate=authenticate,
        system="You help the customers of a mug shop.",
        tools=[list_orders, cancel_order],
    ),
)
