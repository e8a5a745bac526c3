"""By what right a note's workers act: the person's who typed it, or the agent's who left it."""

from decimal import Decimal
from functools import cached_property
from typing import Any

from carl.autonomy.sitting import Sitting
from carl.autonomy.waiting import Waiting
from carl.autonomy.workers.roles import WORKERS, Role
from carl.llm import choosing
from carl.runtime import gate, trust
from carl.runtime.access import allowances, pins, places, tokens, wording
from carl.runtime.access.admission import Admission
from carl.runtime.operation import Answer, Context, Use
from carl.runtime.principal import Principal
from carl.train.config import config_file, load_config
from carl.train.needs import plan_uses
from carl_core.errors import CarlError, InputError, Refused
from carl_core.paths import real

SUPERVISOR = "supervisor"
MINUTES = tokens.SESSION_SECONDS / 60
"""Of an identity, which must outlast a wait for the person. It is revoked when the note ends."""


class Rights:
    def __init__(self, sitting: Sitting) -> None:
        self._sitting, self._note = sitting, sitting.note
        self._person = Context(sitting.context.cwd, tokens=())

    def establish(self, choice: choosing.Choice) -> None:
        self._require_trust()
        chatting = Admission("ask", {}, self._person, ())
        for use in choosing.uses(choice):
            chatting.add(use)
        if self._note.identity:
            self._require_leave_to_spend()
        elif self.supervisor and not self._note.ask_first:
            self._allow_training()
            self._note_what_the_config_names()

    @cached_property
    def supervisor(self) -> Principal:
        return tokens.verify(self._own_token)

    def token_of(self, role: Role) -> str:
        """The same at each sitting, since an approval is for one identity."""
        can = [name for name in role.operations if self.supervisor.can(name)]
        supervisor = Context(self._person.cwd, tokens=(self._own_token,))
        return self._identity("identity.delegate", {"name": role.name, "can": can}, supervisor)

    def answer(self, request: dict[str, Any]) -> Answer | None:
        """The person's own `carl train` would read and run these without asking."""
        known = self._sitting.work.get("named_by_config")
        if not known or self._note.ask_first or request["operation"].startswith("code."):
            return None
        same_code = request["code"].items() <= known["code"].items()
        if same_code and {*request["needs"]} <= {*known["needs"]}:
            return Answer(True, f"carl.yaml named this when note {self._note.id[:8]} began.", ())
        return None

    @cached_property
    def _own_token(self) -> str:
        if self._note.identity:
            return tokens.again(self._note.identity)
        can = sorted({name for role in WORKERS.values() for name in role.operations})
        wanted = {"name": SUPERVISOR, "can": [*can, tokens.DELEGATE], "session": self._note.id}
        return self._identity("identity.issue", wanted | {"project": str(self._note.root)})

    def _identity(self, how: str, wanted: dict[str, Any], by: Context | None = None) -> str:
        known, name = self._sitting.work["identities"], wanted["name"]
        if name not in known:
            made = gate.run(how, wanted | {"minutes": MINUTES}, by or self._person)
            self._sitting.keep(identities=known | {name: made["id"]})
        return tokens.again(self._sitting.work["identities"][name])

    def _require_trust(self) -> None:
        if trust.is_trusted(self._note.root):
            return
        message = f"{self._note.root} isn't trusted, and its files could instruct the workers."
        if (reply := self._note.reply_to("trust")) and not reply["approved"]:
            raise Refused("carl.trust.read_only", message, "Run `carl trust acknowledge` first.")
        raise Waiting("trust", message, "Approving trusts it, as `carl trust acknowledge` does.")

    def _allow_training(self) -> None:
        if self._sitting.work.get("allowed_in") == self._note.tries:
            return
        allowances.revoke([each.id for each in allowances.granted(self._note.id)])
        # A little more than the note has, so that it is the note's own cap that stops it.
        wanted = {"purposes": ["train", "exec"], "minutes": self._note.max_minutes + 5}
        gate.run("allowance.grant", wanted | {"session": self._note.id}, self._person)
        self._sitting.keep(allowed_in=self._note.tries)

    def _note_what_the_config_names(self) -> None:
        root = self._note.root
        if "named_by_config" in self._sitting.work or not (file := config_file(root, None)):
            return
        try:
            uses = [*plan_uses(load_config(file, [], root), Context(root))]
        except InputError as error:
            hint = "Until it is mended, what it names needs approval."
            self._sitting.context.warn_of(CarlError(error.code, error.message, hint))
            return
        seen = places.Places(root)
        uses = [Use(each.effect, real(each.path)) for each in uses if each.path]
        uses = [it for it in uses if it.effect == "exec" or seen.target(it)["place"] == "outside"]
        code = [each.path for each in uses if each.path and each.effect == "exec"]
        named = {
            "needs": [wording.in_words(each, seen.target(each)) for each in uses],
            "code": {str(path): pins.fingerprint(path) for path in code},
        }
        self._sitting.keep(named_by_config=named)

    def _require_leave_to_spend(self) -> None:
        """The chat model is paid for by the person, who didn't ask for this note."""
        note = self._note
        if self.supervisor.parent or not self.supervisor.can(tokens.DELEGATE):
            raise Refused(
                "carl.gate.capability",
                f"{note.author} may not delegate, so a note of its in prose can have no workers.",
                "Write it as /commands, or add the note yourself.",
            )
        if self._sitting.work.get("allowed_in") == note.tries:
            return
        agent = Context(self._person.cwd, tokens=(self._own_token,), principal=self.supervisor)
        asked = {"text": note.content, "note": note.id, "try": note.tries}
        admission = Admission("queue.add", asked, agent, ("text",))
        admission.add(Use("spend", dollars=Decimal(note.max_budget_usd)))
        admission.obtain_approval(lambda request, answer: None)
        admission.reserve()
        self._sitting.keep(allowed_in=note.tries)
