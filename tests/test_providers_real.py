"""`carl ask` with real models: in llama.cpp over both protocols, in Ollama, and in this process."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import httpx2
import pytest

from carl.llm import choosing
from carl.llm.types import CONTEXT_OVERFLOW, Message, Request
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests.provider_server import KEY_NAMES
from tests.test_export_gguf import _installed

pytestmark = pytest.mark.slow
GRANITE, SMOL = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 8192
# Granite's template in Ollama's language. The one that `carl export` writes has no tools.
WITH_TOOLS = """<|start_of_role|>system<|end_of_role|>{{ .System }}

You are provided with function signatures within <tools></tools> XML tags:
<tools>{{ range .Tools }}
{{ json . }}{{ end }}
</tools>

For each tool call, return a json object with function name and arguments within \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|end_of_text|>
{{ range .Messages }}{{ if eq .Role "tool" }}<|start_of_role|>user<|end_of_role|>
<tool_response>
{{ .Content }}
</tool_response><|end_of_text|>
{{ else if ne .Role "system" }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}\
{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|end_of_text|>
{{ end }}{{ end }}<|start_of_role|>assistant<|end_of_role|>"""


@contextmanager
def serving(start, health):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command, environment = start(port)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as server:
        try:
            while True:
                assert server.poll() is None, f"{command} ended"
                with suppress(httpx2.ConnectError):
                    if httpx2.get(f"http://127.0.0.1:{port}{health}", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", environment
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(model):
        folder = tmp_path_factory.mktemp("gguf") / "model"
        gate.call(
            "export", run=model, format="gguf", precision="q8_0", output=str(folder), no_verify=True
        )
        return folder

    return export


@pytest.fixture
def served(exported, monkeypatch, scratch):
    for variable in KEY_NAMES.values():
        monkeypatch.delenv(variable, raising=False)

    def llama_cpp(model, port):
        command = [_installed("llama.cpp", "llama-server"), "--offline", "--jinja", "--temp", "0"]
        command += ["--model", next(exported(model).glob("*.gguf")), "--ctx-size", str(WINDOW)]
        command += ["--threads", "1"]
        return [*command, "--host", "127.0.0.1", "--port", str(port), "--parallel", "1"], {}

    def ollama(model, port):
        address = f"127.0.0.1:{port}"
        environment = {"HOME": str(scratch.parent), "PATH": os.defpath, "OLLAMA_HOST": address}
        # Should it ask for anything outside, it is sent to itself.
        environment |= {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": address, "HTTP_PROXY": address}
        environment["OLLAMA_CONTEXT_LENGTH"] = str(WINDOW)
        return [_installed("ollama", "ollama"), "serve"], environment

    @contextmanager
    def serve(provider, model):
        monkeypatch.setenv("CARL_PROVIDER", provider)
        if provider == "local":
            monkeypatch.setenv("CARL_CHAT_MODEL", model)
            monkeypatch.setenv("CARL_CONTEXT_WINDOW", str(WINDOW))
            yield
            return
        start, health = (ollama, "/") if provider == "ollama" else (llama_cpp, "/health")
        with serving(lambda port: start(model, port), health) as (url, environment):
            if provider == "ollama":
                file = scratch.parent / "Modelfile"
                gguf = next(exported(model).glob("*.gguf"))
                own = (exported(model) / "Modelfile").read_text().partition("\n")[2]
                own = f'TEMPLATE """{WITH_TOOLS}"""' if model == GRANITE else own
                # Through its OpenAI route, a temperature in the Modelfile may be overridden.
                file.write_text(f"FROM {gguf}\n{own}\nPARAMETER top_k 1\nPARAMETER num_thread 1")
                create = [_installed("ollama", "ollama"), "create", "it", "-f", file]
                subprocess.run(create, env=environment, check=True)
            monkeypatch.setenv("CARL_BASE_URL", url)
            yield

    return serve


each_provider = pytest.mark.parametrize("name", ["llamacpp", "anthropic", "ollama", "local"])


@each_provider
def test_granite_reads_a_file_with_a_tool_and_answers_from_it(carl, served, scratch, name):
    (scratch / "notes.txt").write_text("The best learning rate was 0.00037.\n")
    carl("trust", "acknowledge")
    with served(name, GRANITE):
        # Left to itself, it may copy the project's long path, and get it wrong.
        prompt = 'Call file_read with {"path": "notes.txt"}. What was the best learning rate?'
        done = carl("ask", prompt, "--max-budget-usd", "0.01", "--json")
        assert done.code == 0, done.out
        assert ("file.read", "ok") in [
            (it["name"], it["outcome"]) for it in done.json["tool_calls"]
        ]
        assert "0.00037" in done.json["answer"]
        assert "can't call tools" not in done.err
        assert float(done.json["cost"]["cost_usd"]) == 0
        if name == "ollama":
            return
        assert done.json["cost"]["cache_read_input_tokens"] > 1000
        model = choosing.connect(Context(), choosing.require(Context()))
        assert model.window == WINDOW
        with pytest.raises(CarlError) as overflow:
            model.complete(Request("", [Message("user", "word " * 2 * WINDOW)]), "turn")
        assert overflow.value.code == CONTEXT_OVERFLOW


@each_provider
def test_the_user_is_told_that_smollm2_cannot_call_tools(carl, served, name):
    carl("trust", "acknowledge")
    with served(name, SMOL):
        done = carl("ask", "What is the capital of France?", "--json")
    assert "can't call tools" in done.err
    assert "Paris" in done.json["answer"]
