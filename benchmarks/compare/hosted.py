"""`greenroom serve` under the `service` load: the chat app, or with `--telegram` a bot.

    python -m benchmarks.compare.hosted SETTING [TELEGRAM_URL]

`remote.py` starts it. Each line of its input names a method of `Meter`, and is answered with a line
of JSON. It ends with its input.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from concurrent.futures import Future

from attrs import evolve

from . import ours, shop
from .load import Setting
from .meter import Meter

BOT_WRITES = 1000
"""Each second. Telegram allows that with paid broadcasts; its usual 30 would cap any library."""


def obey(loop):
    meter = Meter()
    for line in sys.stdin:
        if not loop.done():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        answer = asyncio.run_coroutine_threadsafe(getattr(meter, line.strip())(), loop.result())
        print(json.dumps(answer.result()), flush=True)
    os._exit(0)


def serve(setting, *flags):
    from greenroom.cli import main

    global APP
    APP = {"providers": [ours.provider(setting)], "assistants": [ours.assistant(setting)]}
    sys.argv[1:] = ["serve", "__main__:APP", f"--store=sqlite:///{setting.database}", *flags]
    main()


def raise_the_bots_pace():
    from greenroom.channels import Telegram

    pace = Telegram.pace
    Telegram.pace = evolve(pace.faster(BOT_WRITES / pace.per_second), chat=pace.chat)


if __name__ == "__main__":
    setting = Setting(**json.loads(sys.argv[1]), tools=shop.TOOLS)
    # The command makes its own loop, and shows it to nobody. A signal's handler runs within it.
    loop = Future()
    signal.signal(signal.SIGUSR1, lambda *_: loop.set_result(asyncio.get_running_loop()))
    threading.Thread(target=obey, args=[loop], daemon=True).start()
    if sys.argv[2:]:
        os.environ.update(TELEGRAM_TOKEN=f"1:{setting.key}", TELEGRAM_API_URL=sys.argv[2])
        raise_the_bots_pace()
        serve(setting, "--telegram", "--allow=everyone")
    else:
        os.environ["GREENROOM_TOKEN"] = setting.key
        serve(setting, "--port=0")
