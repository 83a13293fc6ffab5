"""Who pays for a turn, and how its charges reach the store."""

from functools import partial

from ..config.services import Services
from ..ledger import Payer, charge_id
from ..mailbox import Mailbox
from ..money.meter import Tab
from ..queue.edit import Stored
from ..records import QueuedTurn


def open_tab(services: Services, stored: Stored, turn: QueuedTurn, mailbox: Mailbox) -> Tab:
    """The commits of a child and of a `chat` are not kept, so their charges go apart."""
    meter, record = services.meter, stored.record
    payer = partial(Payer, turn.user_id or record.user_id, record.account)
    if services.lineage:
        return meter.loose_tab(payer(services.lineage.root))
    if services.store is not meter.store:
        return meter.loose_tab(payer(), counts_turn=True)
    next_id = turn.next_charge or charge_id()
    return Tab(meter, payer(stored.conversation_id), next_id, not turn.charged, mailbox.advance)
