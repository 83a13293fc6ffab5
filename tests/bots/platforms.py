"""Loopback stand-ins for Telegram, Discord and Slack, which hold a bot to their documented limits.

Their clocks run `speed` times faster. Each sends a message again until it is acknowledged, but for
Discord, which has no acknowledgements and keeps a history instead.

Where the docs give no number, these choose one: Telegram's and Slack's "short bursts" are 5 writes
in 3 s, Slack's "several hundred" posts a minute are 300, and Discord, which tells a channel's limit
only in headers, gives it 5 writes in 5 s. Slack's rich text gets a section's 3,000 characters.
"""

import html
import json
import re
import time
from collections import defaultdict, deque
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

from aiohttp import web

from greenroom import channels
from greenroom.testing.stand_in import Shown, StandIn, until

caller = ContextVar("caller")
"""Whose request this is, for a bot that puts `/~NUMBER` after the stand-in's address."""


def units(text):
    return len(text.encode("utf-16-le")) // 2


class Platform(StandIn):
    url = "http://127.0.0.1:1"

    def __init__(self):
        super().__init__()
        self.sockets, self.files, self.told = [], {}, {}
        self.times = defaultdict(deque)
        self.limited = 0
        """How many requests went past a rate limit."""
        self.typed = set()

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=30_000_000)
        app.router.add_get("/socket{rest:/?}", self._connect)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield
        finally:
            await runner.cleanup()

    async def before_handling(self, request):
        """For a test to replace."""

    async def _handle(self, request):
        if named := re.match(r"/~(\d+)(.*)", request.raw_path):
            request = request.clone(rel_url=named[2])
        caller.set(named and int(named[1]))
        await self.before_handling(request)
        return await self.handle(request)

    async def _connect(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        try:
            await self.greet(socket)
            async for message in socket:
                await self.hear(socket, message.json())
        except ConnectionError:
            pass  # The bot was killed.
        finally:
            with suppress(ValueError):
                self.sockets.remove(socket)
        return socket

    def too_fast(self, *limits):
        """Each limit is what it counts, how many, and in how many seconds."""
        now = time.monotonic() * self.speed
        for key, most, seconds in limits:
            times = self.times[key]
            while times and times[0] <= now - seconds:
                times.popleft()
            if len(times) >= most:
                self.limited += 1
                return True
        for key, *_ in limits:
            self.times[key].append(now)
        return False

    def fits(self, what, text, most):
        if not (fine := text.strip() and units(text) <= most):
            self.faults.append(f"{what} of {units(text)} characters")
        return fine

    def keep(self, data):
        self.files[name := str(next(self.ids))] = data
        return name

    async def until_told(self, key):
        await until(lambda: key in self.told)
        return self.told.pop(key)


class Telegram(Platform):
    bot_id = 99

    def __init__(self):
        super().__init__()
        self.updates, self.polls, self.conflicts = [], 0, 0
        self.entities = {}

    def channel(self, token="1:made-up", **options):
        return channels.Telegram(token, api_url=self.url, **options)

    def message(self, id, chat, user, **more):
        chat, _, topic = chat.partition("/")
        return {
            "message_id": int(id),
            "date": 1,
            "chat": {"id": int(chat), "type": "supergroup" if chat[0] == "-" else "private"},
            "from": {"id": int(user), "is_bot": user == "99", "first_name": "Ann"},
            **({"is_topic_message": True, "message_thread_id": int(topic)} if topic else {}),
            **more,
        }

    def push(self, **update):
        self.updates.append({"update_id": next(self.ids), **update})

    async def say(self, said):
        text = f"@A_bot {said.text}" if said.mention else said.text
        for number, file in enumerate(said.files or [None]):
            more = {"caption" if file else "text": text} if not number else {}
            if file:
                about = {"file_id": self.keep(file.data), "file_unique_id": "u"}
                about |= {"mime_type": file.media_type, "file_name": file.filename}
                if file.media_type.startswith("image/"):
                    more["photo"] = [{**about, "width": 1, "height": 1, "file_name": None}]
                elif file.media_type == "audio/ogg":
                    more["voice"] = {**about, "duration": 1}
                else:
                    more["document"] = about
            if len(said.files) > 1:
                more["media_group_id"] = str(said.id)
            if said.quote:
                more["reply_to_message"] = self.message(1, said.chat, "2", text=said.quote)
            self.push(message=self.message(said.id * 10 + number, said.chat, said.user, **more))

    async def press(self, chat, post, user, data):
        id, who = str(next(self.ids)), {"id": int(user), "is_bot": False, "first_name": "Ann"}
        query = {"id": id, "from": who, "chat_instance": "1", "data": data}
        self.push(callback_query={**query, "message": self.message(post, chat, "99")})
        return await self.until_told(id)

    async def handle(self, request):
        method, form = request.path.rpartition("/")[2], await request.post()
        if request.content_type == "application/json":  # Telegram reads it as it does a form.
            given = (await request.json()).items()
            form = {name: each if type(each) is str else json.dumps(each) for name, each in given}
        if "bot1:made-up/" not in request.path:
            return self.error(401, "Unauthorized")
        if request.path.startswith("/file/"):
            return web.Response(body=self.files[method])
        match method:
            case "getMe":
                names = {"first_name": "B", "username": "a_bot"}
                return self.ok({"id": self.bot_id, "is_bot": True, **names})
            case "getUpdates":
                return await self.poll(request, form)
            case "getFile":
                id = form["file_id"]
                return self.ok({"file_id": id, "file_unique_id": "u", "file_path": id})
            case "answerCallbackQuery":
                self.fits("A notice", form["text"], 200)
                self.told[form["callback_query_id"]] = form["text"]
                return self.ok(True)
        return self.write(method, form)

    async def poll(self, request, form):
        mine = self.polls = self.polls + 1
        offset = int(form.get("offset", 0))
        self.updates = [update for update in self.updates if update["update_id"] >= offset]
        seconds = int(form["timeout"])
        await until(lambda: self.updates or self.polls != mine or not request.transport, seconds)
        if self.polls != mine:
            self.conflicts += bool(request.transport)
            return self.error(409, "Conflict: terminated by other getUpdates request")
        return self.ok(self.updates[: int(form["limit"])])

    def write(self, method, form):
        room, id = form["chat_id"], form.get("message_id")
        chat = "/".join(filter(None, [room, form.get("message_thread_id")]))
        if id:  # An edit names no topic.
            topics = (name for name in self.chats if name.startswith(f"{room}/"))
            chat = (
                room
                if id in self.chats[room]
                else next((t for t in topics if id in self.chats[t]), room)
            )
        own = (room, 20, 60) if room[0] == "-" else (room, 5, 3)
        trouble = None if method == "sendChatAction" else self.trouble(chat)
        if trouble == "busy" or self.too_fast(own, ("all", 30, 1)):
            return self.error(429, "Too Many Requests", parameters={"retry_after": 1})
        if trouble:
            return self.error(
                *{
                    "down": (502, "Bad Gateway"),
                    "closed": (403, "Forbidden: bot was blocked by the user"),
                    "content": (400, "Bad Request: can't parse entities"),
                }[trouble]
            )
        if id and id not in self.chats[chat]:
            return self.error(400, "Bad Request: message to edit not found")
        if method == "sendChatAction":
            self.typed.add(chat)
            return self.ok(True)
        if method == "deleteMessage":
            del self.chats[chat][id]
            return self.ok(True)
        if attached := form.get("photo") or form.get("document"):
            shown = Shown(file=form[attached.removeprefix("attach://")].file.read())
        elif not (shown := self.shown(form)):
            return self.error(400, "Bad Request: message is too long, or empty")
        if id and self.chats[chat][id] == shown and self.entities[id] == form.get("entities"):
            return self.error(400, "Bad Request: message is not modified")
        id = id or str(next(self.ids))
        self.chats[chat][id], self.entities[id] = shown, form.get("entities")
        return self.ok(self.message(id, chat, "99"))

    def shown(self, form):
        text, entities = form["text"], json.loads(form.get("entities", "[]"))
        rows = json.loads(form.get("reply_markup", "{}")).get("inline_keyboard", [])
        buttons = {button["text"]: button["callback_data"] for row in rows for button in row}
        if any(not 0 < len(data.encode()) <= 64 for data in buttons.values()):
            self.faults.append("A button's data is too long")
        if "parse_mode" in form or "true" not in form.get("link_preview_options", ""):
            self.faults.append("Text that is parsed, or whose links are previewed")
        spans = [(e["offset"], e["offset"] + e["length"], e) for e in entities]
        if len(spans) > 100 or any(not 0 <= start < end <= units(text) for start, end, _ in spans):
            self.faults.append("Too many entities, or one outside the text")
        code = [range(start, end) for start, end, e in spans if e["type"] in ("code", "pre")]
        found = re.finditer(r"\bhttps?://[a-z]+\.[a-z]+/\S*|(\B@\w{3,32})", text, re.ASCII)
        names = [units(text[: match.start()]) for match in found if match[1]]
        if any(not any(at in span for span in code) for at in names) or "tg://" in str(entities):
            self.faults.append("A post that pings")
        return Shown(text.strip(), buttons) if self.fits("A post", text, 4096) else None

    def ok(self, result):
        return web.json_response({"ok": True, "result": result})

    def error(self, code, description, **more):
        body = {"ok": False, "error_code": code, "description": description, **more}
        return web.json_response(body, status=code)


def discord_user(id, **more):
    return {"id": str(id), "username": "Ann", "discriminator": "0", "avatar": None, **more}


class Discord(Platform):
    me = discord_user(99, bot=True)
    reads_all = True
    """Whether the bot has the privileged intent."""
    waits = True
    """Whether people wait for the bot to be connected before they write."""

    def __init__(self):
        super().__init__()
        self.nonces, self.intents = {}, {}
        self.history, self.snowflakes, self.reads = defaultdict(dict), {}, []

    def channel(self, token="made-up", **options):
        return channels.Discord(token, api_url=self.url, **options)

    def chat_id(self, number, group=False):
        return str(number + (500_000 if group else 100_000))

    def message(self, id, chat, text, author):
        empty = {name: [] for name in ("attachments", "embeds", "mentions", "mention_roles")}
        flags = dict.fromkeys(("tts", "pinned", "mention_everyone"), False)
        fields = {"id": str(id), "channel_id": chat, "content": text, "author": author}
        return {"type": 0, "edited_timestamp": None, **empty, **flags, **fields}

    async def say(self, said, ago=0):
        await until(lambda: self.sockets or not self.waits, 60)
        sent_at = int((time.time() - ago) * 1000) + 1 - 1_420_070_400_000
        id = self.snowflakes.setdefault(said.id, sent_at << 22 | said.id)
        text = f"<@99> {said.text}" if said.mention else said.text
        hidden = (
            said.group
            and not said.mention
            and not any(intents & 1 << 15 for intents in self.intents.values())
        )
        message = self.message(id, said.chat, "" if hidden else text, discord_user(said.user))
        for file in said.files:
            url = f"{self.url}/cdn/{self.keep(file.data)}"
            about = {"size": len(file.data), "content_type": file.media_type}
            message["attachments"] += [
                {"id": "1", "filename": file.filename, "url": url, "proxy_url": url, **about}
            ]
        if said.quote:
            message["message_reference"] = {"message_id": "1", "channel_id": said.chat}
            message["referenced_message"] = self.message(1, said.chat, said.quote, discord_user(2))
        self.history[said.chat][id] = message
        await self.dispatch("MESSAGE_CREATE", message | ({"guild_id": "5"} if said.group else {}))

    async def press(self, chat, post, user, data):
        id = str(next(self.ids))
        await self.dispatch(
            "INTERACTION_CREATE",
            {
                "id": id,
                "type": 3,
                "token": f"t{id}",
                "version": 1,
                "application_id": "99",
                "attachment_size_limit": 1,
                "channel": {"id": chat, "type": 1},
                "user": discord_user(user),
                "message": self.message(post, chat, "", self.me),
                "data": {"custom_id": data, "component_type": 2},
            },
        )
        return await self.until_told(f"t{id}")

    async def dispatch(self, event, data, sockets=None):
        for socket in list(sockets or self.sockets):
            with suppress(ConnectionError):
                await socket.send_json({"op": 0, "t": event, "s": next(self.ids), "d": data})

    async def greet(self, socket):
        await socket.send_json({"op": 10, "d": {"heartbeat_interval": 40_000}})

    async def hear(self, socket, frame):
        if frame["op"] == 1:
            await socket.send_json({"op": 11})
        elif frame["op"] == 2:
            self.intents[socket] = frame["d"]["intents"]
            if self.intents[socket] & 1 << 15 and not self.reads_all:
                self.faults.append("An intent that the bot does not have")
            ready = {"session_id": "s", "resume_gateway_url": f"{self.url}/socket"}
            ready |= {"user": self.me, "guilds": [{"id": "5", "unavailable": True}]}
            await self.dispatch("READY", ready, [socket])
            room = {"type": 0, "name": "room", "position": 0}
            rooms = [
                {**room, "id": chat, "last_message_id": str(max(said))}
                for chat, said in self.history.items()
                if int(chat) > 500_000 and said
            ]
            await self.dispatch("GUILD_CREATE", {"id": "5", "channels": rooms}, [socket])
            self.sockets.append(socket)

    async def handle(self, request):
        path = request.path.split("/")[1:]
        if path[0] == "cdn":
            return web.Response(body=self.files[path[1]])
        if request.headers.get("Authorization") != "Bot made-up":
            return self.ok({"code": 0, "message": "401: Unauthorized"}, 401)
        if path[0] == "channels" and self.too_fast(("all", 50, 1)):
            return self.slow_down()
        match path:
            case ["channels", chat, "messages"] if request.method == "GET":
                self.reads.append(chat)
                after, most = int(request.query["after"]), min(int(request.query["limit"]), 100)
                ids = [id for id in sorted(self.history[chat]) if id > after][:most]
                return self.ok([self.history[chat][id] for id in reversed(ids)])
            case ["users", "@me"]:
                return self.ok(self.me)
            case ["gateway"]:
                return self.ok({"url": f"{self.url}/socket"})
            case ["oauth2", *_]:
                about = dict.fromkeys(("name", "description", "verify_key"), "")
                about |= {"bot_public": False, "bot_require_code_grant": False, "icon": None}
                return self.ok(
                    {"id": "99", "owner": self.me, "flags": self.reads_all << 19, **about}
                )
            case ["interactions", id, *_]:
                if self.nonces.setdefault(id, request) is not request:
                    return self.ok({"code": 40060, "message": "Already acknowledged"}, 400)
                return web.Response(status=204)
            case ["webhooks", _, token, *_]:
                self.told[token] = (await request.json())["content"]
                return self.ok({})
            case ["channels", chat, "typing"]:
                self.typed.add(chat)
                return web.Response(status=204)
        if request.content_type == "multipart/form-data":
            form = await request.post()
            body = json.loads(form["payload_json"]) | {"file": form["files[0]"].file.read()}
        else:
            body = await request.json() if request.method != "DELETE" else None
        return self.write(path[1], path[3] if path[3:] else None, body)

    def write(self, chat, id, body):
        trouble = self.trouble(chat)
        if trouble == "busy" or self.too_fast((chat, 5, 5)):
            return self.slow_down()
        if trouble:
            status, code = {"down": (503, 0), "closed": (403, 50013), "content": (400, 50035)}[
                trouble
            ]
            return self.ok({"code": code, "message": "No"}, status)
        if not id and body.get("enforce_nonce"):
            self.fits("A nonce", body["nonce"], 25)
            if (id := self.nonces.get(body["nonce"])) in self.chats[chat]:
                return self.ok(self.message(id, chat, self.chats[chat][id].text, self.me))
        if id and id not in self.chats[chat]:
            return self.ok({"code": 10008, "message": "Unknown Message"}, 404)
        if body is None:
            del self.chats[chat][id]
            return web.Response(status=204)
        if "file" in body:
            shown = Shown(file=body["file"])
        else:
            if body.get("allowed_mentions") != {"parse": []} or not body.get("flags", 0) & 4:
                self.faults.append("A post that may ping, or preview a link")
            if not self.fits("A post", body["content"], 2000):
                return self.ok({"code": 50035, "message": "Invalid Form Body"}, 400)
            row = [button for row in body["components"] for button in row["components"]]
            shown = Shown(body["content"].strip(), {b["label"]: b["custom_id"] for b in row})
            for data in shown.buttons.values():
                self.fits("A button's data", data, 100)
        id = self.nonces[body.get("nonce")] = id or str(next(self.ids))
        self.chats[chat][id] = shown
        return self.ok(self.message(id, chat, shown.text, self.me))

    def slow_down(self):
        return self.ok({"retry_after": 1 / self.speed, "global": False}, 429, Via="1.1 google")

    def ok(self, body, status=200, **headers):
        # discord.py takes a content type with a charset for text.
        headers["Content-Type"] = "application/json"
        return web.Response(body=json.dumps(body).encode(), status=status, headers=headers)


class Slack(Platform):
    def __init__(self):
        super().__init__()
        self.unacknowledged, self.homes, self.metadata = {}, {}, {}
        self.rich, self.closed_to_edits = set(), set()

    def channel(self, token="xoxb-made-up", app_token="xapp-made-up", **options):
        return channels.Slack(token, app_token, api_url=self.url, **options)

    def user_id(self, number):
        return f"U{number}"

    def chat_id(self, number, group=False):
        return f"C{number}/1.1" if group else f"D{number}"

    async def say(self, said):
        channel, _, thread = said.chat.partition("/")
        text = ("<@UBOT> " if said.mention else "") + html.escape(said.text, quote=False)
        event = {"channel": channel, "user": said.user, "ts": f"{said.id}.1", "text": text}
        event |= {"thread_ts": thread} if thread else {}
        event |= {"attachments": [{"is_share": True, "text": said.quote}]} if said.quote else {}
        for file in said.files:
            url = f"{self.url}/files/{self.keep(file.data)}"
            about = {
                "url_private_download": url,
                "mimetype": file.media_type,
                "name": file.filename,
            }
            event |= {"subtype": "file_share", "files": [*event.get("files", ()), about]}
        kind = {"type": "message", "channel_type": "channel" if said.group else "im"}
        for kind in [kind, *[{"type": "app_mention"}] * said.mention]:  # noqa: B020
            payload = {"type": "event_callback", "team_id": "T1", "event": event | kind}
            await self.send("events_api", payload)

    async def press(self, chat, post, user, data):
        channel, _, thread = chat.partition("/")
        payload = {
            "type": "block_actions",
            "team": {"id": "T1"},
            "user": {"id": user, "team_id": "T1"},
            "channel": {"id": channel},
            "message": {"ts": post, "thread_ts": thread or None},
            "actions": [{"type": "button", "action_id": f"greenroom{data}", "value": data}],
        }
        await self.send("interactive", payload)
        return await self.until_told(user)

    async def send(self, kind, payload):
        id = str(next(self.ids))
        self.unacknowledged[id] = [{"type": kind, "envelope_id": id, "payload": payload}, None]
        await self.flush()

    async def flush(self):
        """Each event goes to one connection, and again if that closes before it has answered."""
        for entry in list(self.unacknowledged.values()):
            if self.sockets and entry[1] not in self.sockets:
                entry[1] = self.sockets[hash(entry[0]["envelope_id"]) % len(self.sockets)]
                with suppress(ConnectionError):
                    await entry[1].send_json(entry[0])

    async def greet(self, socket):
        await socket.send_json({"type": "hello"})
        self.sockets.append(socket)
        await self.flush()

    async def hear(self, socket, frame):
        self.unacknowledged.pop(frame["envelope_id"], None)

    async def handle(self, request):
        method, _, name = request.path[1:].partition("/")
        if method == "upload":
            self.files[name] = await request.read()
            return web.Response(text="OK")
        token = "xapp" if method == "apps.connections.open" else "xoxb"
        if request.headers.get("Authorization") != f"Bearer {token}-made-up":
            return self.error("invalid_auth")
        as_json = request.content_type == "application/json"
        body = {**request.query, **await (request.json() if as_json else request.post())}
        match method:
            case "files":
                return web.Response(body=self.files[name])
            case "apps.connections.open":
                return self.ok(url=f"{self.url}/socket")
            case "auth.test":
                return self.ok(team_id="T1", user_id="UBOT", bot_id="B1")
            case "chat.postEphemeral":
                self.told[body["user"]] = body["text"]
                return self.ok()
            case "conversations.history" | "conversations.replies":
                if self.too_fast((method, 50, 60)):
                    return self.error("ratelimited", 429)
                posts = self.chats["/".join(filter(None, [body["channel"], body.get("ts")]))]
                from_oldest = "oldest" in body or "ts" in body
                page = list(posts if from_oldest else reversed(posts))[: int(body["limit"])]
                own = [{"ts": id, "bot_id": "B1", "metadata": self.metadata[id]} for id in page]
                return self.ok(messages=own)
            case "files.getUploadURLExternal":
                return self.ok(file_id=(id := self.keep(b"")), upload_url=f"{self.url}/upload/{id}")
        return self.write(method, body)

    def write(self, method, body):
        channel, id = body.get("channel") or body["channel_id"], body.get("ts")
        chat = self.homes[id] if id else "/".join(filter(None, [channel, body.get("thread_ts")]))
        trouble = self.trouble(chat)
        limits = [(channel, 5, 3), (method, 300 if method == "chat.postMessage" else 100, 60)]
        if trouble == "busy" or self.too_fast(*[(method, 50, 60)] if id else limits):
            return self.error("ratelimited", 429, {"Retry-After": str(1 / self.speed)})
        if trouble:
            names = {"down": "internal_error", "closed": "is_archived", "content": "invalid_blocks"}
            return self.error(names[trouble])
        if id and id not in self.chats[chat]:
            return self.error("message_not_found")
        if method == "chat.delete":
            del self.chats[chat][id]
            return self.ok()
        rich = "markdown_text" in body or "rich_text" in [b["type"] for b in body.get("blocks", ())]
        if id in self.rich and not rich:
            return self.error("block_mismatch")
        if id in self.closed_to_edits:
            return self.error("edit_window_closed")
        if "files" in body:
            shown = Shown(file=self.files[json.loads(body["files"])[0]["id"]])
        elif not (shown := self.shown(body)):
            return self.error("msg_too_long")
        id = id or f"{next(self.ids)}.2"
        self.chats[chat][id], self.homes[id] = shown, chat
        self.metadata.setdefault(id, body.get("metadata", {}))
        if rich:
            self.rich.add(id)
        return self.ok(ts=id, files=[{}])

    def shown(self, body):
        parsed = body.get("markdown_text") or body.get("text", "")
        everyone = re.search(r"@(here|channel|everyone)\b", body.get("markdown_text", ""))
        if everyone or re.search(r"<[@!][a-zA-Z]", parsed):
            self.faults.append("A post that pings")
        if "ts" not in body and (body["unfurl_links"] or body["unfurl_media"]):
            self.faults.append("A post that previews links")
        if "markdown_text" in body:
            if body.keys() & {"text", "blocks"}:
                self.faults.append("markdown_text_conflict")
            return Shown(parsed.strip()) if self.fits("A post", parsed, 12_000) else None
        block, *actions = body["blocks"]
        buttons = {b["text"]["text"]: b["value"] for row in actions for b in row["elements"]}
        for data in buttons.values():
            self.fits("A button's data", data, 2000)
        [element] = block["elements"][0]["elements"] if "elements" in block else [block["text"]]
        text = element["text"]
        return Shown(text.strip(), buttons) if self.fits("A block", text, 3000) else None

    def ok(self, **fields):
        return web.json_response({"ok": True, **fields})

    def error(self, name, status=200, headers=None):
        return web.json_response({"ok": False, "error": name}, status=status, headers=headers)


PLATFORMS = [Telegram, Discord, Slack]
