"""Emptying the outbox. All of it is safe to repeat, so a lost answer only means sending again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from carl.camp.client import Client
from carl.camp.forwarding import outbox, seals, signals, stretches
from carl.runtime.database import transaction
from carl.runtime.keys import signing_key
from carl.runtime.ledger import layout, lines
from carl_core.errors import CarlError, Refused
from carl_core.files import to_json
from carl_core.retry import Transient

INGEST, APPEND, HELD = "/api/axon/ingest", "/api/ledger/append", "/api/ledger/held"
FORKED, EDITED, CONFLICT = (f"carl.ledger.{each}" for each in ("forked", "edited", "conflict"))
BATCH_ITEMS, BATCH_BYTES = 200, 2 << 20
LARGEST_CONTENT = 400_000
"""Far more than the gate records of a step. A larger one goes without its content."""
BLOCKS_A_PASS = 20_000
T = TypeVar("T")


class Delivery:
    def __init__(self, camp: Client, poll: Callable[[], None] = lambda: None) -> None:
        self._camp, self._account, self._poll = camp, camp.session.account, poll
        self.steps = self.blocks = self.already_there = self.lost = 0
        self.refusal: CarlError | None = None
        """The first, of a block."""

    def send_all(self, *, recheck: bool = False) -> None:
        """With `recheck`, the camp is asked what it holds even if nothing is waiting."""
        conflicts = 0
        while recheck or outbox.waiting_blocks(self._account, 1):
            recheck = False
            try:
                self._send_blocks()
            except CarlError as error:
                if error.code != CONFLICT:
                    raise
                # Another process has sent blocks since this one asked.
                if (conflicts := conflicts + 1) == 5:
                    raise Transient(error.code, error.message, error.hint) from error
        while self._send_steps():
            pass

    def _send_steps(self) -> bool:
        unsent = outbox.unsent_steps(self._account, BATCH_ITEMS)
        made = (
            (
                id,
                to_json(signals.content(step))
                if step and content and not signals.is_of_every_org(step)
                else "",
                step,
            )
            for id, step, content in unsent
        )
        # A step has up to four signals, and each holds its content.
        for batch in _batches(made, lambda item: 4 * min(len(item[1]), LARGEST_CONTENT)):
            allowed = self._allows_content()
            told = [
                signal
                for _, text, step in batch
                if step
                for signal in signals.signals(
                    step, with_content=allowed and 0 < len(text) <= LARGEST_CONTENT
                )
            ]
            self._post(INGEST, {"format": signals.FORMAT, "signals": told}, len(told))
            outbox.steps_sent(id for id, _, _ in batch)
            self.steps += len(batch)
        return len(unsent) == BATCH_ITEMS

    def _send_blocks(self) -> None:
        self._allows_content()
        public = lines.key_text(signing_key("ledger"))
        outbox.reconcile(self._account, public, held := self._held(public))
        if not (waiting := outbox.waiting_blocks(self._account, BLOCKS_A_PASS)):
            return
        with layout.snapshot(layout.folder()) as chain:
            numbers = seals.located(chain, waiting)
            unseen = set(waiting)
            found = seals.in_order(chain, numbers, held, public) if numbers else ()
            for batch in _batches(found, lambda it: 2 * min(len(it.line), LARGEST_CONTENT)):
                unseen -= {each.step for each in batch}
                if not self._append(public, batch, waiting):
                    # The rest were sealed as following a block that the camp didn't take.
                    return
        if unseen:
            # Told once: unlike a refused one, such a block can never be sent.
            outbox.forget(unseen)
            self.lost += len(unseen)
            message = "Blocks that were to be sent are no longer in this machine's ledger."
            error = CarlError("carl.ledger.missing", message, "Run `carl ledger verify`.")
            self.refusal = self.refusal or error

    def _append(self, public: str, batch: list[seals.Found], content: Mapping[str, bool]) -> bool:
        for each in (it for it in batch if not it.is_sound):
            message = f"Block {each.label.number} is not as this machine's key signed it."
            error = CarlError(EDITED, message, "It isn't sent. Run `carl ledger verify`.")
            self._refuse(public, _named([each]), error)
        batch = [it for it in batch if it.is_sound]
        allowed, key = self._allows_content(), signing_key("ledger")
        items = [
            seals.seal(it, self._account, key)
            | ({"line": it.line.decode()} if allowed and _may_go(it, content) else {})
            for it in batch
        ]
        try:
            body = {"format": seals.FORMAT, "key": public, "blocks": items}
            accepted = self._post(APPEND, body, len(items))
        except Refused as error:
            if error.code not in (FORKED, EDITED):
                raise
            # Those before it stay waiting, and those after it descend from it.
            at = error.context.get("block")
            bad = next((index for index, it in enumerate(batch) if it.label.number == at), 0)
            self._refuse(public, _named(batch[bad:]), error)
            return False
        outbox.settle(public, _named(batch))
        self.blocks += accepted
        self.already_there += len(batch) - accepted
        return True

    def _refuse(self, key: str, blocks: list[tuple[str, int]], error: CarlError) -> None:
        outbox.settle(key, blocks, error)
        self.refusal = self.refusal or error

    def _held(self, key: str) -> outbox.Ranges:
        answer = self._camp.get(HELD, key=key)
        try:
            return [(int(first), int(last)) for first, last in answer["held"]]
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise self._camp.not_a_camp("no list of blocks") from error

    def _post(self, path: str, body: dict[str, Any], count: int) -> int:
        """How many were new. Only an answer that accounts for every one acknowledges them."""
        if not count:
            return 0
        headers, sent = {"Content-Type": "application/json"}, to_json(body).encode()
        answer = self._camp.answer_of(self._camp.send("POST", path, headers, content=sent))
        match answer:
            case {"accepted": int(new), "duplicates": int(old)} if new + old == count:
                return new
        raise self._camp.not_a_camp("no acknowledgement")

    def _allows_content(self) -> bool:
        """Asked just before each request. Raises if the login or the consent has gone."""
        self._poll()
        with transaction() as db:
            now = stretches.observe(db)
        if now.account != self._account or not now.telemetry:
            message = "The login or the consent to telemetry ended while sending."
            raise Refused("carl.forwarding.withdrawn", message, "The rest stays on this machine.")
        return now.content


def _may_go(block: seals.Found, content: Mapping[str, bool]) -> bool:
    fits = content[block.step] and len(block.line) <= LARGEST_CONTENT
    return fits and not signals.is_of_every_org(seals.step_in(block.line))


def _named(blocks: list[seals.Found]) -> list[tuple[str, int]]:
    return [(each.step, each.label.number) for each in blocks]


def _batches(items: Iterable[T], weight: Callable[[T], int]) -> Iterator[list[T]]:
    """`weight` leaves out an item's summary, for which the other half of a request is room."""
    batch: list[T] = []
    size = 0
    for item in items:
        if batch and (len(batch) == BATCH_ITEMS or size + weight(item) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += weight(item)
    if batch:
        yield batch
