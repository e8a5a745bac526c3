"""Operations as tools of a real LangGraph graph, and of a real NeMo Agent Toolkit workflow."""

import asyncio
import json
from pathlib import Path

import pytest

from carl.bridges.hosts.installing import install
from carl.runtime import gate, trace, trust
from tests.hosting import ROWS, InGraph, refused, with_nat

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def rows(scratch):
    (scratch / "rows.csv").write_text(ROWS)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_graph_runs_operations_and_hears_of_their_errors(scratch, is_async):
    def ask(tool, **arguments):
        state = kit.asking(tool, arguments)
        done = asyncio.run(graph.ainvoke(state)) if is_async else graph.invoke(state)
        return done["messages"][-1].status, json.loads(done["messages"][-1].content)

    trust.acknowledge(scratch)
    with install((kit := InGraph()).host, can=["data.*", "train", "run.list"]):
        graph = kit.graph()
        assert ask("carl_data_check", file="rows.csv")[1]["kept"] == 2
        assert ask("carl_data_convert", file="rows.csv", output="out.jsonl")[0] == "success"
        assert len((scratch / "out.jsonl").read_text().splitlines()) == 2
        assert ask("carl_run_list") == ("success", [])
        status, told = ask("carl_data_check", file="rows.csv", colour="red")
        assert (status, told["error"]["code"]) == ("error", "carl.usage.invalid")
        # LangChain has a `config` of its own.
        assert "absent.yaml" in ask("carl_train", config="absent.yaml")[1]["error"]["message"]
    assert ask("carl_run_list")[1]["error"]["code"] == "carl.identity.revoked"


def test_a_model_is_shown_the_schema_and_never_the_token():
    from langchain_core.utils.function_calling import convert_to_openai_tool

    with install(tools := [], can=["file.read"]):
        shown = convert_to_openai_tool(tools[0])["function"]
        assert (shown["name"], shown["parameters"]["required"]) == ("carl_file_read", ["path"])
        assert tools[0]._agent.token not in f"{tools[0]!r} {tools[0].model_dump()}"


def test_what_cant_be_offered_is_refused(scratch):
    refused("carl.trust.read_only", [], can=["data.check", "train"])
    refused("carl.host.invalid", [], can=["secret.set"])
    trust.acknowledge(scratch)
    for can in ([], ["host.call"], ["consent.set"]):
        refused("carl.host.invalid", [], can=can)
    assert gate.call("identity.list") == []


WORKFLOW = """
function_groups:
  carl:
    _type: carl
    can: [data.check, data.convert, file.read, train]
    include: [data_convert, file_read]
workflow:
  _type: current_datetime
"""
_RUN = """
import asyncio, json, sys
from nat.builder.workflow_builder import WorkflowBuilder
from nat.runtime.loader import load_config

async def main():
    async with WorkflowBuilder.from_config(load_config("workflow.yml")) as builder:
        schema = (await builder.get_function("carl__file_read")).input_schema.model_json_schema()
        workflow = await builder.build(entry_function="carl__data_convert")
        async with workflow.run(sys.argv[1]) as runner:
            print(json.dumps([schema, json.loads(await runner.result())]))

asyncio.run(main())
"""


def test_nemo_finds_the_plugin_and_runs_a_workflow_from_yaml(scratch):
    trust.acknowledge(scratch)
    Path("workflow.yml").write_text(WORKFLOW)
    assert with_nat("nat", "validate", "--config_file", "workflow.yml").returncode == 0
    done = with_nat("python", "-c", _RUN, '{"file": "rows.csv", "output": "out.jsonl"}')
    assert done.returncode == 0, done.stderr[-3000:]
    schema, result = json.loads(done.stdout.splitlines()[-1])
    assert (schema["required"], schema["properties"]["path"]["type"]) == (["path"], "string")
    assert result["kept"] == len((scratch / "out.jsonl").read_text().splitlines()) == 2
    assert [it.actor for it in trace.steps(action="data.convert")] == ["agent:nemo"]
    assert gate.call("identity.list") == [] and gate.call("ledger.verify")["ok"]
