"""The library as one persona sees it: finding artifacts, and adding them."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from carl.genome import catalogue, life, store
from carl.genome.artifact import (
    IN_USE,
    MOST_EXAMPLES,
    SHORT,
    Artifact,
    Kind,
    Provenance,
    State,
    as_kept,
    check_labels,
    check_provenance,
    content_id,
)
from carl.genome.catalogue import Catalogue
from carl.runtime.operation import Context
from carl.runtime.prefixes import refuse_several
from carl.runtime.settings import setting
from carl_core.errors import CarlError, InputError, Refused, nearest
from carl_core.redaction import excerpt

ACCESS = "genome.access"


class Library:
    def __init__(self, context: Context, *, for_others: bool = False) -> None:
        """The person sees everything, unless as a persona or `for_others`, as a server is."""
        self.context, who = context, context.principal
        # A delegate's name is its parent's, a slash and its own.
        named = who.name.partition("/")[0] if who.is_agent else setting("persona", context.cwd)
        self.persona = named or who.label
        self.sees_all = not (named or for_others)

    def catalogue(self) -> AbstractContextManager[Catalogue]:
        return catalogue.opened(self.context.chain)

    def can_see(self, artifact: Artifact) -> bool:
        return self.sees_all or artifact.owner in (None, self.persona)

    def require_open(self, artifact: Artifact) -> Artifact:
        if self.can_see(artifact):
            return artifact
        attempt = {"artifact": artifact.id[:SHORT], "persona": self.persona}
        with self.context.chain.step(ACCESS, attempt):
            raise Refused(
                "carl.genome.private",
                f"That artifact is private to another persona than {self.persona}.",
                "`carl genome list` shows those that are open to you.",
            )

    def require_own(self, artifact: Artifact) -> Artifact:
        """Or an agent could change what everyone is served, with no comparison and no approval."""
        made_by = artifact.provenance.creator.partition("/")[0]
        is_own = made_by == f"agent:{self.persona}" and not artifact.provenance.peer
        if self.context.principal.is_agent and not (is_own or artifact.owner == self.persona):
            raise Refused(
                "carl.genome.not_yours",
                f"An agent may change only what it added, and {artifact.label} is another's.",
                "Ask the person to do it.",
            )
        return artifact

    def all(self, kind: str | None = None, states: Sequence[State] = IN_USE) -> list[Artifact]:
        """Newest first."""
        with self.catalogue() as rows:
            found = rows.select("kind = coalesce(?, kind)", kind)
        return [each for each in found if each.state in states and self.can_see(each)]

    def find(self, reference: str, *, exact: bool = False) -> Artifact:
        """A name leads to its newest version. Unless `exact`, a retired id leads on as well."""
        with self.catalogue() as rows:
            line = self._line(rows, reference, exact=exact)
        self.require_open(line[0])
        return self.require_open(line[-1])

    def usable(self, reference: str, kind: Kind | None = None) -> Artifact:
        found = self.find(reference)
        if kind and found.kind != kind:
            message = f"{found.label} is of the kind {found.kind}, not {kind}."
            raise InputError(
                "carl.genome.invalid", message, f"See `carl genome list --kind {kind}`."
            )
        if found.state == "retired":
            raise InputError(
                "carl.genome.retired",
                f"{found.label} is retired, and has no successor.",
                f"Bring it back with `carl genome adopt {found.id[:SHORT]}`.",
            )
        return found

    def _line(self, rows: Catalogue, reference: str, *, exact: bool) -> list[Artifact]:
        if reference.isascii():
            if named := rows.holder(reference):
                return [named]
            if earlier := rows.select("name = ?", reference):
                return earlier[:1] if exact else rows.line_from(earlier[0])
        line = rows.line_from(self._by_id(rows, reference))
        living = (at for at, each in enumerate(line) if exact or each.state != "retired")
        return line[: next(living, len(line)) + 1]

    def _by_id(self, rows: Catalogue, reference: str) -> Artifact:
        found = []
        if reference == "last":
            found = [each for each in rows.select() if self.can_see(each)][:1]
        elif reference.isascii() and reference.isalnum():
            found = rows.select("id GLOB ?", f"{reference}*")
            found = [each for each in found if self.can_see(each)] or found[:1]
        refuse_several("carl.genome.ambiguous", reference, [each.label for each in found])
        if found:
            return found[0]
        names = {each.name for each in rows.select() if self.can_see(each)}
        close = nearest(reference[:80], names)
        raise InputError(
            "carl.genome.not_found",
            f"There is no artifact '{excerpt(reference, 80)}'."
            + f" Did you mean '{close}'?" * bool(close),
            "`carl genome list` shows them."
            if names
            else "Add one with `carl genome add RUN --name NAME --description TEXT`.",
        )

    def check_new(self, name: str, description: str, supersedes: Artifact | None = None) -> None:
        """For long work, so that it isn't done for a name that `add` will refuse."""
        check_labels(name, description)
        with self.catalogue() as rows:
            rows.require_free(name, supersedes.id if supersedes else None)

    def add(
        self,
        kind: Kind,
        content: store.Content,
        name: str,
        description: str,
        provenance: Provenance,
        *,
        details: Mapping[str, Any] | None = None,
        examples: Sequence[str] = (),
        private: bool = False,
        expected_id: str | None = None,
    ) -> Artifact:
        """Adding the same again changes nothing, but for putting back lost or damaged files."""
        check_labels(name, description)
        check_provenance(kind, provenance)
        with self.catalogue() as rows:
            parents = [each for each in map(rows.get, provenance.artifacts) if each]
            old = rows.get(provenance.supersedes)
        owner, asked = self._owner_of_new(parents, old, private=private), _mixed(examples, parents)
        with store.scratch() as folder:
            files = store.stage(content, folder / "files")
            id = content_id(kind, files)
            if expected_id not in (None, id):
                message = f"The files of '{name}' don't have the hash that they should."
                raise Refused("carl.genome.damaged", message, "Nothing was added.")
            said, told = as_kept(description), dict(details or {})
            new = Artifact(id, kind, name, said, provenance, files, time.time(), owner, told, asked)
            # One transaction, so that whoever loses a race for the name or the id leaves nothing.
            with self.catalogue() as rows:
                if not (known := rows.get(id)):
                    life.check_addition(rows, new)
                    store.put(new, folder / "files")
                    return life.enter(rows, new)
            _require_same(self.require_open(known), new)
            if provenance.supersedes not in (None, id):
                self.require_own(known)
            with self.catalogue() as rows:
                life.check_addition(rows, new)
            store.put(known, folder / "files")
        if not provenance.peer:
            self._warn_if_ignored(known, new)
        with self.catalogue() as rows:
            return life.enter(rows, new)

    def _warn_if_ignored(self, known: Artifact, new: Artifact) -> None:
        pairs = {
            "description": (known.description, new.description),
            "licence": (known.provenance.licence, new.provenance.licence),
        }
        if kept := [key for key, (old, given) in pairs.items() if old != given]:
            message = (
                f"{known.label} is in the library already, and keeps its {' and '.join(kept)}."
            )
            flags = " ".join(f"--{key} TEXT" for key in kept)
            hint = f"To change that: carl genome adopt {known.id[:SHORT]} {flags}"
            self.context.warn_of(CarlError("carl.genome.exists", message, hint))

    def with_file(self, sha256: str) -> Artifact | None:
        """The oldest that has it, and one that is open to all before one that is private."""
        with self.catalogue() as rows:
            found = rows.select("instr(record, ?)", f'"sha256": "{sha256}"')
        own = filter(self.can_see, reversed(found))
        return min(own, key=lambda each: each.owner is not None, default=None)

    def _owner_of_new(
        self, parents: Sequence[Artifact], old: Artifact | None, *, private: bool
    ) -> str | None:
        """What is made from a private artifact is as private."""
        known = [self.require_open(each) for each in (*parents, old) if each]
        owners = {each.owner for each in known if each.owner}
        if private:
            owners.add(self.persona)
        if len(owners) > 1:
            message = f"This would mix what is private to {' and to '.join(sorted(owners))}."
            raise InputError("carl.genome.invalid", message, "Use one persona's artifacts.")
        owner = next(iter(owners), None)
        if old and old.owner != owner:
            message = f"A private artifact can't supersede {old.label}, which others may be using."
            raise InputError("carl.genome.invalid", message, "Give it a name of its own.")
        return owner

    def touch(self, artifact: Artifact) -> Artifact:
        with self.catalogue() as rows:
            rows.update(artifact, used=(now := time.time()))
        return replace(artifact, used=now)


def _mixed(examples: Sequence[str], parents: Sequence[Artifact]) -> list[str]:
    """A blend or a refinement is for what its parents were for."""
    in_turn = chain.from_iterable(zip_longest(examples, *(each.examples for each in parents)))
    return [*dict.fromkeys(filter(None, in_turn))][:MOST_EXAMPLES]


def _require_same(known: Artifact, new: Artifact) -> None:
    if (known.name, known.owner) != (new.name, new.owner):
        private = f", private to {known.owner}" if known.owner else ", open to all"
        raise InputError(
            "carl.genome.exists",
            f"The same files are in the library already, as {known.label}"
            f"{private * (known.owner != new.owner)}.",
            f"See `carl genome show {known.id[:SHORT]} --exact`.",
        )
