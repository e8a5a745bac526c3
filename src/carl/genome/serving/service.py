"""The server without its HTTP: who answers a request, and what is done between requests."""

import gc
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from carl.genome.artifact import STATES, Artifact
from carl.genome.library import Library
from carl.genome.refining import traffic
from carl.genome.serving import prompting
from carl.genome.serving.answering import Answer, News
from carl.genome.serving.asking import ChatAsked, TextAsked
from carl.genome.serving.foreseeing import Forecast
from carl.genome.serving.loading import Loader
from carl.genome.serving.paging import Pager, Why
from carl.genome.serving.prompting import Route
from carl.genome.serving.seating import Seats
from carl.runtime.governor import limits
from carl.runtime.models import ModelSource
from carl.runtime.operation import Context, Event
from carl.runtime.settings import setting
from carl_core.errors import CarlError, InputError, as_carl_error

if TYPE_CHECKING:
    from carl.genome.recalling.recaller import Recaller

BASE, AUTO = "base", "auto"
LOOK_SECONDS, DISK_SECONDS, RETRY_SECONDS = 1.0, 30.0, 60.0


class Service:
    def __init__(
        self, context: Context, source: ModelSource, device: str | None, max_new_tokens: int
    ) -> None:
        self.context, self.source, self.max_new_tokens = context, source, max_new_tokens
        self._device, self.started = device, time.time()
        self._library = Library(context, for_others=True)
        self.limits = limits.current(context.cwd, device)
        self._loader = Loader(context, source, setting("device", context.cwd, device))
        self.base, self.pager = self._loader.base, Pager(context, self._loader, self.limits)
        self.seats = Seats(self.limits.concurrency)
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._forecast = Forecast()
        self._guess: tuple[str, Artifact] | None = None
        self._looked = self._swept = -float("inf")
        self._failed: dict[str, float] = {}
        self._edited: dict[str, CarlError] = {}
        self.base.release_memory()
        # Loading sets off full collections, which would halt every answer to look through torch.
        gc.freeze()

    def close(self) -> None:
        gc.unfreeze()
        self.seats.close()
        self.pager.close()

    def adapters(self) -> list[Artifact]:
        return [each for each in self._library.all("adapter") if not self._loader.misfit(each)]

    def prompts(self) -> list[Artifact]:
        """Those of deployments, each of which stands for a model with that prompt."""
        found = []
        for each in (it for it in self._library.all("prompt") if it.fits(self.source.base)):
            # Whoever asks for one that can't be served is told why.
            with suppress(InputError):
                self.route(each.id)
                found.append(each)
        return found

    def named(self, reference: str) -> Artifact | None:
        """None is the base."""
        route = self.route(reference)
        return route.named or route.adapter

    def route(self, reference: str) -> Route:
        """The library is asked each time, so its changes count at once."""
        if reference == BASE or (reference == self.source.base and "/" in reference):
            return Route()
        found = self._library.usable(reference)
        route = prompting.of_prompt(self._library, found) if found.kind == "prompt" else None
        if not route:
            found = found if found.kind == "adapter" else self._library.usable(reference, "adapter")
            route = prompting.of_adapter(found)
        if route.adapter:
            self._loader.require_fit(route.adapter)
        elif not found.fits(self.source.base):
            message = f"{found.label} is for {found.provenance.base}, not {self.source.base}."
            raise InputError("carl.adapter.mismatch", message, "Serve that model.")
        return route

    def begin(self, asked: ChatAsked | TextAsked, tell: Callable[[News], None]) -> Answer:
        chosen, recall = self._recalled(asked.task) if asked.model == AUTO else (None, None)
        route = prompting.of_adapter(chosen) if asked.model == AUTO else self.route(asked.model)
        self.seats.add(answer := Answer(self, asked, route, recall, tell))
        return answer

    def abandon(self, answer: Answer) -> None:
        answer.is_abandoned = True
        if self.seats.withdraw(answer):
            self.count("abandoned")

    @cached_property
    def _recaller(self) -> "Recaller":
        from carl.genome.recalling.recaller import Recaller

        def in_passing(event: Event) -> None:
            # An activity would stay on the screen for as long as the server runs.
            self.context.emit(replace(event, kind=event.kind.replace("activity", "info")))

        library = Library(replace(self.context, emit=in_passing), for_others=True)
        return Recaller(library, self.source.base)

    def _recalled(self, task: str) -> tuple[Artifact | None, str | None]:
        # It is saved only so that feedback can be traced to it.
        recall = self._recaller.recall(task, save=traffic.is_kept())
        for each in recall.ranked if self._recaller.suits(recall) else ():
            if each.related and not self._loader.misfit(each.artifact):
                return each.artifact, recall.id
        return None, recall.id

    def count(self, what: str, more: int = 1) -> None:
        with self._lock:
            self._counts[what] += more

    def foresee(self, artifact: Artifact | None) -> None:
        with self._lock:
            if artifact and (name := self._forecast.after(artifact.name)):
                self._guess = name, artifact

    def settle(self, answer: Answer) -> None:
        """Before the client has the end, since its feedback may follow at once."""
        asked, artifact, first = answer.asked, answer.artifact, answer.finished[0]
        self.count("answered")
        is_raw = bool(artifact.details.get("documents")) if artifact else self.source.documents
        chat = asked if isinstance(asked, ChatAsked) and not is_raw else None
        exchange = traffic.Exchange(
            answer.id,
            self.source.base,
            artifact.id if artifact else None,
            chat.turns if chat else [],
            {"content": first.text, "tool_calls": first.calls} if first.calls else first.text,
            first.finish_reason,
            answer.recall,
            chat.offered if chat else None,
        )
        with self._going_on():
            traffic.keep(self.context, exchange)
            if artifact:
                self._library.touch(artifact)

    def tend(self) -> None:
        """Called often, by one thread."""
        if time.monotonic() - self._looked >= LOOK_SECONDS:
            self._looked = time.monotonic()
            with self._going_on():
                self._follow()
                self._tell_of_edits()
        with self._lock:
            guess, self._guess = self._guess, None
        if guess and self.limits.prefetching:
            self._prefetch(*guess)

    def _tell_of_edits(self) -> None:
        told, self._edited = self._edited, prompting.edited(self.source.base)
        for evolution in self._edited.keys() - told.keys():
            self.context.warn_of(self._edited[evolution])

    def _follow(self) -> None:
        seen = limits.recent(self.context.cwd, self._device)
        before, now = self.limits, seen.limits
        with self._library.catalogue() as rows:
            marked = rows.select("pinned AND kind = 'adapter' AND state != 'retired'")
        pinned = self._servable(marked)
        self.pager.follow(now, pinned)
        self.seats.resize(now.concurrency)
        self.limits = now
        if (before.policy, before.step) != (now.policy, now.step):
            message = f"The governor is at step {now.step} of its policy {now.policy}{seen.why}."
            self.context.emit(Event("governor", message, asdict(now)))
        # What torch keeps for later counts as used, and would hold the governor at its step.
        if now.step > before.step or now.accelerator_cache_bytes < before.accelerator_cache_bytes:
            self.base.release_memory()
        for each in pinned:
            self._fetch(each, "pin")
        if self.pager.pins_overflow():
            message = "The pinned adapters take more than the governor's cache, and stay there."
            hint = "Unpin some with `carl genome pin NAME --off`."
            self._loader.warn_once(CarlError("carl.serve.pins", message, hint))
        is_due = time.monotonic() - self._swept >= DISK_SECONDS
        if is_due or now.disk_cache_bytes != before.disk_cache_bytes:
            self._swept = time.monotonic()
            self.pager.fit_disk(self._servable(self._library.all("adapter", STATES)))

    def _servable(self, adapters: list[Artifact]) -> list[Artifact]:
        return [it for it in adapters if self._library.can_see(it) and not self._loader.misfit(it)]

    def _prefetch(self, name: str, beside: Artifact) -> None:
        with self._going_on():
            with self._library.catalogue() as rows:
                holder = rows.holder(name)
            for each in self._servable([holder] if holder and holder.kind == "adapter" else []):
                if self.pager.has_room_for(each, beside):
                    self._fetch(each, "prefetch")

    def _fetch(self, artifact: Artifact, why: Why) -> None:
        is_resting = time.monotonic() < self._failed.get(artifact.id, 0)
        if is_resting or self.pager.is_ready(artifact) or self.context.stop_requested:
            return
        self._failed[artifact.id] = time.monotonic() + RETRY_SECONDS
        with self._going_on(), self.pager.held(artifact, why):
            del self._failed[artifact.id]

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - one adapter's fault mustn't end the server
            self._loader.warn_once(as_carl_error(error))

    def stats(self) -> dict[str, Any]:
        totals = ("answered", "failed", "abandoned", "paused", "tokens")
        now = {"running": self.seats.taken, "waiting": len(self.seats.waiting)}
        return {
            "base": self.source.base,
            "device": str(self.base.device),
            "governor": asdict(self.limits),
            "requests": now | {each: self._counts[each] for each in totals},
            **self.pager.stats(),
        }
