"""A chat backend on Flask, whose worker threads share one runtime.

SECRET_KEY=... GREENROOM_MODEL=anthropic:MODEL python examples/flask_app.py
curl -b jar -c jar localhost:5000/chat --json '{"text": "Hello", "key": "1"}'
"""

import json
import logging
import os
import secrets
from collections.abc import Iterator

from flask import Flask, Response, abort, request, session

import greenroom
from greenroom import sync


def create_app(ai: sync.Runtime, secret_key: str) -> Flask:
    app = Flask(__name__)
    app.config.update(
        SECRET_KEY=secret_key, SESSION_COOKIE_SAMESITE="Strict", MAX_CONTENT_LENGTH=100_000
    )

    def conversation() -> sync.Conversation:
        """The visitor's own, by a signed cookie. Put your application's user id here."""
        user = session.setdefault("user", secrets.token_hex(16))
        return ai.conversation(f"web:{user}", system="Be brief.", user_id=user)

    @app.post("/chat")
    def chat() -> Response:
        """Streams the answer so far, a JSON line at a time. A repeated `key` repeats its answer."""
        body = request.get_json()
        if not isinstance(body, dict) or not isinstance(body.get("text"), str):
            abort(400, 'Send {"text": "..."}.')
        run = conversation().send(body["text"], key=body.get("key"))
        run.accepted()

        def lines() -> Iterator[str]:
            try:
                for text in run.updates(every=0.1):
                    yield json.dumps({"text": text}) + "\n"
                yield json.dumps({"done": True}) + "\n"
            except greenroom.GreenroomError as error:
                yield json.dumps({"error": type(error).__name__}) + "\n"

        return Response(lines(), mimetype="application/x-ndjson")

    @app.post("/stop")
    def stop() -> tuple[str, int]:
        conversation().stop()
        return "", 204

    @app.get("/history")
    def history() -> list[dict[str, str]]:
        return [{"role": m.role, "text": m.text} for m in conversation().state().messages]

    @app.errorhandler(greenroom.GreenroomError)
    def refuse(error: greenroom.GreenroomError) -> tuple[dict[str, str], int]:
        if isinstance(error, greenroom.ArgumentError):
            return {"error": str(error)}, 400
        return {"error": type(error).__name__}, 503

    return app


if __name__ == "__main__":
    logging.basicConfig()
    with sync.open_runtime(store="sqlite:///flask.db") as ai:
        create_app(ai, os.environ["SECRET_KEY"]).run()
