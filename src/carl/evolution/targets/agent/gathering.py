"""Where the decisions come from: this project's recorded work, or a file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from carl.agent import prompt, sessions
from carl.agent.catalogue import Catalogue
from carl.agent.intent import classify
from carl.agent.trajectories import reading
from carl.agent.trajectories.trajectory import Trajectory
from carl.agent.wording import Wording
from carl.evolution.targets.agent.decisions import moments_of
from carl.evolution.targets.agent.moments import Moment
from carl.evolution.targets.agent.texts import Text
from carl.llm.choosing import Choice
from carl.runtime import deployments
from carl.runtime.access.places import project_of
from carl.runtime.access.tools import visible_tools
from carl.runtime.operation import Context
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt


def from_records(context: Context, text: Text, only_with: Choice | None) -> Iterator[Moment]:
    """A chat that was held with a local model mustn't go to a hosted one for want of a flag."""
    project, withheld = project_of(context), Counter[str]()
    versions, record_of = deployments.versions(project, text.key), cache(sessions.record_of)
    for each in reading.recorded(project, context.warn_of):
        if not (found := [*moments_of(each, text, versions)]):
            continue
        held = record_of(each.session)
        # A worker's session doesn't keep its host.
        elsewhere = only_with and (
            held.provider != only_with.provider or held.host not in ("", only_with.host)
        )
        if elsewhere:
            withheld[str(held.provider)] += 1
        else:
            yield from found
    if withheld and only_with:
        message = (
            f"{withheld.total()} trajectories are left out: they were held with "
            f"{', '.join(withheld)}, and would now go to {only_with.provider} at {only_with.host}."
        )
        hint = f"To send them there, pass --provider {only_with.provider}."
        context.warn_of(CarlError("carl.session.moved", message, hint))


def from_file(context: Context, text: Text, file: Path) -> list[Moment]:
    project = project_of(context)
    versions = deployments.versions(project, text.key)
    offered = visible_tools(Principal("agent", "carl", project=project, session="replay"))
    catalogue = cache(lambda intent: Catalogue(offered, intent))
    found: list[Moment] = []
    unused = []
    for each in (read := reading.from_file(file)):
        whole = _as_a_chat(each, text, project, catalogue(classify(each.request)))
        found += (own := [*moments_of(whole, text, versions)])
        unused += [] if own else [each]
    if not found:
        raise InputError(
            "carl.evolve.no_examples",
            f"None of the {len(read)} examples in {file.name} has a decision that the model made "
            f"with {text.key} before it.",
            "Give what `carl trace export --format trajectories` wrote of work with that text. "
            "For the chat's prompts and skills, requests with replies and no system text also do.",
        )
    if unused:
        message = (
            f"{len(unused)} of the {len(read)} examples in {file.name} have no decision to replay, "
            f'such as "{excerpt(unused[0].request, 60)}".'
        )
        hint = f"One needs {text.key} before it, and an answer or a valid call of the agent's."
        context.warn_of(CarlError("carl.evolve.no_examples", message, hint))
    return found


def _as_a_chat(it: Trajectory, text: Text, project: Path, catalogue: Catalogue) -> Trajectory:
    """A row with no system text or tools of its own gets those that a chat would have today."""
    if it.system:
        return it if it.tools else replace(it, tools=tuple(catalogue.tools))
    system = prompt.system_text(True, catalogue.more, "", True, wording=Wording(project))
    system += f"\n\n# Skill: {text.skill}\n\n{text.current}" * bool(text.skill)
    return replace(it, system=system, tools=it.tools or tuple(catalogue.tools))
