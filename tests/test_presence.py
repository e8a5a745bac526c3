"""The coherence gate, and `carl presence`."""

import pytest

from carl.runtime import gate, trace
from carl.runtime.operation import Context
from carl.runtime.watching.presence import recent
from carl_core import presence
from carl_core.errors import Refused
from carl_core.steps import Channel, Coherence, Step, new_id


def step(r=None, outcome="ok", chain="c", action="infer", **coherence):
    carried = None if r is None else Coherence(kuramoto_r=r, **coherence)
    return Step(new_id(), chain, "agent:bot", action, 1.0, 0.5, outcome, coherence=carried)


def test_r_is_the_mean_of_the_last_sixteen_that_carry_one():
    steps = [step(0.0), *(step(r) for r in [0.2, 0.6] * 8), *[step(outcome="error")] * 30]
    assert presence.read(steps) == presence.Reading(pytest.approx(0.4), "steps", 16, False)


def test_with_no_r_the_probe_is_the_success_rate():
    steps = [step(outcome="error")] * 20 + [
        step(),
        step(float("nan")),
        step(),
        step(None, "denied"),
    ]
    assert presence.read(steps, 4) == presence.Reading(0.75, "probe", 4, False)
    assert presence.read(steps, probe=lambda steps: [0.1]).r == 0.1


def test_no_data_and_a_constant_signal_are_said_and_refused_only_if_asked():
    assert presence.CoherenceGate(list)([]) == presence.Reading(None, "none", 0, False)
    assert presence.CoherenceGate(list)([step(0.9)] * 4).constant
    assert not presence.CoherenceGate(list)([step(0.9)] * 3).constant
    strict = presence.CoherenceGate(list, needs_data=True, needs_variation=True)
    for steps, code in (([], presence.NO_DATA), ([step(0.9)] * 4, presence.CONSTANT)):
        with pytest.raises(Refused) as refused:
            strict(steps)
        assert refused.value.code == code


def test_it_is_one_of_the_gates_checks_and_its_own_refusals_do_not_count(agent):
    bot = agent()
    check = presence.CoherenceGate(lambda request: recent(request.principal.session))
    trace.keep(step(outcome="error", chain=bot.session))
    for _ in range(3):
        with pytest.raises(Refused, match=r"R is 0\.00 over 1 steps"):
            gate.run("run.list", {}, bot.context(), [check])
    bot.call("run.list")
    assert gate.run("run.list", {}, bot.context(), [check]) == []


def test_the_report_says_when_there_is_no_data_and_leaves_no_step(carl):
    assert "no data" in carl("presence").out
    found = carl("presence", "--json").json
    assert (found["has_data"], found["kuramoto_r"], found["phase"]) == (False, None, None)
    assert carl("presence", "--window", "0").code == 2


def test_the_report_finds_r_behind_many_other_steps(carl):
    trace.keep(step(0.3, channel=Channel(0.8, 0.6, 1.0, 2.0)))
    trace.keep(step(0.5, channel=Channel(0.6, 0.4, 0.5, 4.0)))
    for _ in range(9):
        trace.keep(step(action="[red]x\x1b[2J", outcome="denied"))
    found = carl("presence", "--window", "2", "--json").json
    assert (found["kuramoto_r"], found["phase"], found["samples"]) == (0.4, "liquid", 2)
    assert found["channel"] == {"phi": 0.7, "cloud": 0.5, "success_rate": 0.75, "latency": 3.0}
    assert len(found["recent_denials"]) == 2
    assert "[red]x\\x1b[2J" in carl("presence").out


def test_the_report_flags_a_constant_signal(carl):
    for _ in range(4):
        trace.keep(step(1.0))
    assert "R never varied" in carl("presence").out


def test_an_agent_sees_only_its_own_chain(agent):
    bot = agent()
    trace.keep(step(0.9))
    bot.call("run.list")
    with pytest.raises(Refused, match="own chain"):
        bot.call("presence", chain="c")
    found = bot.call("presence")
    assert (found["kuramoto_r"], found["source"], found["phase"]) == (0.5, "success_rate", None)
    assert [each["code"] for each in found["recent_denials"]] == ["carl.presence.not_yours"]
    assert gate.run("presence", {"chain": "c"}, Context())["kuramoto_r"] == 0.9
