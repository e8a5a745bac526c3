"""One call's way past the gate's checks: capability, policy, consent, tier, approval, allowance."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from carl.runtime import consent, index
from carl.runtime.access import allowances, approvals, pins, places, tiers, wording
from carl.runtime.access.policy.judge import judge_for
from carl.runtime.operation import Answer, Context, Use
from carl.runtime.principal import Principal, person
from carl_core.errors import CarlError, Refused
from carl_core.hashing import hash_value
from carl_core.paths import real
from carl_core.redaction import mask, mask_all

Decide = Callable[[str, Answer], object]
"""Puts the answer to a request through the gate."""


def identify(context: Context) -> Principal:
    if not context.tokens:
        return person()
    from carl.runtime.access import tokens

    return tokens.narrowest(context.tokens)


def check_capability(principal: Principal, name: str, cwd: Path) -> None:
    if not principal.is_agent:
        return
    if not principal.can(name) or not index.OPERATIONS[name].for_agents:
        raise Refused(
            "carl.gate.capability",
            f"{principal.name} may not call {name}.",
            "`carl identity show` lists what it may call.",
        )
    if not (principal.project and real(cwd).is_relative_to(principal.project)):
        raise Refused(
            "carl.identity.invalid_target",
            f"{principal.name} is bound to {principal.project}, and this is {cwd}.",
            "Work in that folder.",
        )


class Admission:
    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Any],
        context: Context,
        chosen: Sequence[str],
        *,
        is_hosted: bool = False,
    ) -> None:
        """`arguments` hold no secret parameter. `chosen` are those that aren't defaults."""
        self._chosen, self._is_hosted = chosen, is_hosted
        self._name, self._arguments, self._context = name, arguments, context
        self._principal = context.principal
        self.project = places.project_of(context)
        self._tool = arguments["tool"] if is_hosted else ""
        self._judge = judge_for(self._principal, name, self.project, self._tool)
        self._tiers = tiers.TierCheck(name, context)
        self.names_files = bool(self._judge and self._judge.policy.tests_paths)
        """If the policy doesn't, what holds for a folder holds for all that it shows."""
        self.uses: dict[Use, None] = {}
        self._to_approve: dict[Use, str] = {}
        """Each in words."""
        self._charged: dict[Use, str] = {}
        """Each with its allowance's id."""
        self._approval: dict[str, Any] | None = None

    @cached_property
    def _allowances(self) -> list[allowances.Allowance]:
        session = self._principal.session
        return allowances.open_to(session) if session else []

    def add(self, declared: Use) -> None:
        """Raises if the policy or the user's consent rules it out."""
        if not (use := self._noted(declared)):
            return
        if self._judge:
            allowance = next((each for each in self._allowances if each.covers(use)), None)
            decision = self._judge.enforce(use, has_allowance=allowance is not None)
            if decision.verdict == "approval":
                self._to_approve[use] = self._judge.words(use)
            if decision.on_allowance and allowance:
                self._charged[use] = allowance.id
        self._check_consent(use)
        if use.path and use.effect in ("read", "write") and self.names_files and not use.screened:
            for each in filter(self.excludes, _inside(use, hidden=self._is_hosted)):
                self.add(each)

    def check_tier(self) -> None:
        """After every use has passed policy and consent, since this may ask the camp."""
        self._tiers.require(self.uses)

    def require(self, found: Use) -> None:
        """For a use that turns up while the operation runs, when it is too late to ask anyone."""
        if use := self._noted(found):
            self._check_late(use)
        self._tiers.require([found])

    def _check_late(self, use: Use) -> None:
        if self._judge and self._judge.enforce(use).verdict == "approval":
            raise Refused(
                "carl.policy.denied",
                f"{self._name} turned out to {self._judge.words(use)}, which needs approval.",
                "Ask for that directly.",
            )
        self._check_consent(use)

    def excludes(self, use: Use) -> bool:
        verdict = self._judge.decide_for_file(use).verdict if self._judge else "allow"
        if verdict != "approval" or not use.path:
            return verdict != "allow"
        asked_for = (each.path for each in self._to_approve if each.effect == use.effect)
        return not any(path and use.path.is_relative_to(path) for path in asked_for)

    def _noted(self, use: Use) -> Use | None:
        """With its links followed. None if it is known already."""
        use = replace(use, path=use.path and real(use.path))
        if use in self.uses:
            return None
        self.uses[use] = None
        return use

    def _check_consent(self, use: Use) -> None:
        if use.consent and not consent.given(use.consent):
            raise Refused(
                "carl.consent.required",
                f"{self._name} needs consent to {use.consent}, which is off.",
                f"The person can give it: `carl consent set {use.consent} on`.",
            )

    def obtain_approval(self, decide: Decide, preview: Callable[..., str] | None = None) -> None:
        if not self._to_approve:
            return
        loose = self._digest(self._name, self._arguments)
        answer = approvals.take([self._exact_digest(), loose])
        if answer is None:
            digest = self._exact_digest()
            shown = mask(preview(self._needs_no_approval)) if preview else ""
            asked = approvals.open_request(digest, self._request() | {"preview": shown})
            if self._context.ask and (given := self._context.ask(asked)):
                decide(asked["id"], given)
                # Worked out anew, in case a file was changed while the question was open.
                answer = approvals.take([self._exact_digest()])
            if answer is None:
                raise self._refusal(asked)
        if answer["status"] != "approved":
            raise self._refusal(answer)
        self._approval = answer

    def _needs_no_approval(self, use: Use) -> bool:
        path = use.path and real(use.path)
        within = (it.path for it in self._to_approve if it.effect == use.effect and it.path)
        holds_one = path and any(each.is_relative_to(path) for each in within)
        return not holds_one and replace(use, path=path) not in self._to_approve

    def _refusal(self, request: dict[str, Any]) -> CarlError:
        if request["status"] == "rejected":
            error = Refused(
                "carl.approval.rejected",
                f"{request['decided_by']} rejected this. {request['comment'] or ''}".strip(),
                "Do it another way, or leave it.",
            )
        else:
            needs = ", and to ".join(request["needs"][:4])
            error = Refused(
                "carl.approval.required",
                f"{self._principal.name} needs approval to {needs}.",
                f"Someone else can run `carl approval approve {request['id']}`. "
                "Then repeat the very same call.",
            )
        error.context = {"approval": request}
        return error

    def _request(self) -> dict[str, Any]:
        request: dict[str, Any] = mask_all(
            {
                "actor": self._principal.label,
                "session": self._principal.session,
                "operation": self._name,
                "arguments": self._arguments,
                "cwd": str(self._context.cwd),
                "needs": [*self._to_approve.values()],
                "uses": self.described(),
                "chosen": self._chosen,
            }
        )
        code = [use.path for use in self.uses if use.path and use.effect == "exec"]
        return request | {
            "code": {str(path): pins.fingerprint(path) for path in code},
            # An agent could dress a command as a secret, so that the person never reads it.
            "partly_hidden": request["arguments"] != self._arguments,
        }

    def _digest(self, name: str, arguments: Mapping[str, Any], *more: object) -> str:
        who = self._principal.id or self._principal.label
        cwd = str(real(self._context.cwd))
        return hash_value([who, name, json.dumps(arguments, sort_keys=True), cwd, *more])

    def _exact_digest(self) -> str:
        """A yes is for these files as they are: a config or a reward that is edited loses it."""
        files = [
            pins.fingerprint(use.path) for use in self.uses if use.path and use.effect != "write"
        ]
        return self._digest(self._name, self._arguments, self.described(), files)

    def hand_over(self, name: str, arguments: Mapping[str, Any]) -> None:
        if self._approval:
            call = {"operation": name, "arguments": mask_all(arguments), "chosen": [*arguments]}
            request = self._request() | call | {"code": self._approval["code"]}
            approvals.hand_over(self._digest(name, arguments), request, self._approval)

    @property
    def _timed(self) -> set[str]:
        return {id for use, id in self._charged.items() if use.effect != "spend"}

    def reserve(self) -> None:
        if self._charged:
            allowances.reserve(self._charged)

    def give_back(self, seconds: float) -> None:
        if self._timed:
            reserved = max(use.seconds for use in self._charged)
            allowances.charge(self._timed, -min(max(seconds, 0), reserved))

    @contextmanager
    def watched(self, *, stops_safely: bool) -> Iterator[None]:
        watching: Any = nullcontext()
        if self._principal.is_agent:
            from carl.runtime.access.meter import metered

            watching = metered(self._context, self._timed, stops_safely=stops_safely)
        code = self._approval["code"] if self._approval else {}
        with watching, pins.holding(code), self._tiers.running():
            yield

    def described(self) -> list[dict[str, Any]]:
        return [wording.as_data(use) for use in self.uses]

    def details(self) -> dict[str, Any]:
        """For the step: what it did, and by what right."""
        approval = self._approval or {}
        authority = {
            "identity": self._principal.id,
            "policy": self._judge and self._judge.policy.sha256,
            "allowances": sorted({*self._charged.values()}),
            "approval": approval.get("id"),
            "approved_by": approval.get("decided_by"),
        }
        return {
            "effects": sorted({use.effect for use in self.uses}),
            "uses": self.described(),
            "project": str(self.project),
            "authority": {key: value for key, value in authority.items() if value},
        }


def _inside(use: Use, *, hidden: bool) -> Iterator[Use]:
    """For a folder. Our readers skip hidden names, but one that is replaced loses those too."""
    for parent, folders, files in os.walk(use.path or ""):
        if use.effect == "read" and not hidden:
            folders[:] = [name for name in folders if not name.startswith(".")]
            files = [name for name in files if not name.startswith(".")]
        yield from (Use(use.effect, Path(parent, name)) for name in files)
