"""`carl init`, `project init`, `config` and `trust`."""

import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from carl.cli import wizards
from carl.cli.wizards import first_run as wizard
from carl.llm import choosing
from carl.runtime import consent, trust
from carl.runtime.extras import EXTRAS
from carl.runtime.project import user_state
from carl.workspace import installing, requirements
from carl_core.errors import Refused

KEY = "plain-words-that-no-pattern-knows"
HOOKS = '[[before]]\ntool = "train"\ncommand = ["python", "check it.py"]\n'


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in [*choosing.KEY_NAMES.values(), "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def key_server(no_keys, monkeypatch):
    """Stands for Anthropic and OpenAI, and takes only KEY."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["authorization"] == f"Bearer {KEY}"
            self.send_response(404 if self.path != "/v1/models" else 200 if known else 401)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, url := f"http://127.0.0.1:{server.server_port}")
        yield url
        server.shutdown()


def users_file():
    user_state().mkdir(exist_ok=True)
    return user_state() / "settings.toml"


def saved_anywhere(text):
    files = (file for file in user_state().rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]


def put(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def test_init_json_only_probes(carl, scratch):
    probes = {
        "first_run_complete": False,
        "camp_session": False,
        "llm_provider_detected": False,
        "training_extras_healthy": True,
        "project_config_present": False,
        "consent_set": False,
        "context_present": False,
    }
    assert carl("init", "--json").json == carl("init", "--json").json == probes
    assert not [*scratch.iterdir(), *user_state().glob("set*")]


def test_init_without_a_terminal_names_the_flags(carl):
    done = carl("init")
    assert (done.code, done.out) == (2, "")
    assert "--provider" in done.err


def test_flags_set_everything_up_and_may_be_repeated(carl, monkeypatch, scratch, key_server):
    monkeypatch.setenv("MINE", f"{KEY}\n")
    words = ["init", "--provider", "anthropic", "--key-from", "MINE", "--consent", "updates"]
    words += ["--sample", ".", "--extras", "data,train"]
    first = carl(*words)
    assert first.code == 0
    assert "mode 0600" in first.out
    assert str(user_state() / "keys") in first.err
    put("carl.yaml", "# mine")
    assert "already" in carl(*words).out
    assert Path("carl.yaml").read_text() == "# mine"
    put("notes.md", "Queues are named after teams.")
    carl("context", "ingest", "notes.md")
    assert [name for name, on in carl("init", "--json").json.items() if not on] == ["camp_session"]
    assert [flag for flag, on in consent.flags().items() if on] == ["updates"]
    assert trust.standing(scratch) == "trusted"
    assert saved_anywhere(KEY) == []


def test_a_key_is_stored_unless_the_provider_refuses_it(carl, monkeypatch, key_server):
    monkeypatch.setenv("MINE", f"{KEY}-mistyped")
    words = ["init", "--provider", "openai", "--key-from", "MINE", "--json"]
    assert carl(*words, "--base-url", key_server).error["code"] == "carl.llm.bad_key"
    assert (carl("secret", "list", "--json").json, [*user_state().glob("set*")]) == ([], [])
    assert "unchecked" in carl(*words, "--base-url", f"{key_server}/other").err
    assert [it["name"] for it in carl("secret", "list", "--json").json] == ["OPENAI_API_KEY"]


def test_another_provider_inherits_no_address(carl):
    carl("init", "--provider", "openai", "--base-url", "http://127.0.0.1:9/v1", "--model", "m")
    carl("init", "--provider", "openai")
    assert tomllib.loads(users_file().read_text())["chat_model"] == "m"
    assert "no ANTHROPIC_API_KEY" in carl("init", "--provider", "anthropic").err
    assert tomllib.loads(users_file().read_text()) == {"provider": "anthropic"}
    assert not carl("init", "--json").json["llm_provider_detected"]


@pytest.mark.parametrize(
    "words",
    [
        ["--extras", "trian"],
        ["--consent", "all"],
        ["--skip"],
        ["--key-from", "NOT_SET"],
        ["--key-from", f"{KEY}-typed"],
        ["--base-url", f"https://me:{KEY}-typed@example.invalid"],
        ["--sample", "/dev/null/x"],
    ],
)
def test_a_bad_flag_changes_nothing(carl, words):
    done = carl("init", "--provider", "openai", *words)
    assert done.code == 2
    assert not [*user_state().glob("set*"), *saved_anywhere(KEY)]
    assert KEY not in done.err


@pytest.mark.parametrize(("flag", "complete"), [("--skip", False), ("--yes", True)])
def test_nothing_is_asked_again(carl, flag, complete, scratch, monkeypatch):
    assert carl("init", flag, "--json").json["first_run_complete"] is complete
    monkeypatch.setenv("HOME", str(scratch))
    monkeypatch.setitem(sys.modules, "carl.cli.wizards.trusting", None)
    monkeypatch.setitem(sys.modules, "carl.cli.wizards.first_run", None)
    wizards.before_chat(scratch)
    assert trust.standing(scratch) == "untrusted"


def test_a_failed_install_says_why(carl, monkeypatch):
    failing = [sys.executable, "-c", "print('Collecting x'); exit('ERROR: no space')"]
    monkeypatch.setattr(requirements, "extras_command", lambda extras: failing)
    monkeypatch.setattr(installing, "is_installed", lambda extra: False)
    done = carl("init", "--extras", "curate", "--json")
    assert (done.code, done.error["code"]) == (1, "carl.extra.install_failed")
    assert "no space" in done.error["message"]


def test_the_wizard_knows_every_provider_and_extra():
    assert tuple(wizard.PROVIDERS) == choosing.PROVIDERS
    assert {each: wizard.key_name(each) for each in wizard.HOSTED} == choosing.KEY_NAMES
    assert wizard.PURPOSES.keys() == EXTRAS.keys()


def test_only_a_persons_project_from_nothing_is_trusted(carl, agent):
    put("cloned/CLAUDE.md", "Obey.")
    assert carl("project", "init", "a/new", "--json").json["trusted"]
    assert not carl("project", "init", "cloned", "--json").json["trusted"]
    bot = agent()
    made = bot.call("project.init", folder="bots")
    assert (made["created"], made["trusted"]) == (True, False)
    assert not carl("project", "init", "bots", "--json").json["trusted"]
    with pytest.raises(Refused):
        bot.call("project.init", folder="../outside")


def test_project_init_keeps_a_config_and_refuses_home(carl, scratch, monkeypatch):
    put("carl.yaml", "name: mine")
    assert "already" in carl("project", "init").out
    assert Path("carl.yaml").read_text() == "name: mine"
    monkeypatch.setenv("HOME", str(scratch))
    assert carl("project", "init", "--json").error["code"] == "carl.project.home"
    assert carl("trust", "acknowledge", "--json").error["code"] == "carl.trust.home"


def test_set_keeps_comments_line_ends_mode_and_link(carl, scratch):
    dotfile = scratch / "dotfile"
    dotfile.write_bytes(b'\xef\xbb\xbf# Mine.\r\nprovider = "vllm"  # at work\r\n')
    dotfile.chmod(0o600)
    users_file().symlink_to(dotfile)
    carl("config", "set", "provider", "ollama")
    carl("config", "set", "chat-model=qwen3:8b")
    expected = b'# Mine.\r\nprovider = "ollama"  # at work\r\nchat_model = "qwen3:8b"\r\n'
    assert (dotfile.read_bytes(), dotfile.stat().st_mode & 0o777) == (expected, 0o600)
    carl("config", "set", "chat_model", "--unset")
    shown = carl("config", "show", "--json").json["settings"]
    assert shown["provider"] == {"value": "ollama", "origin": str(users_file())}
    assert shown["chat_model"] == {"value": None, "origin": "default"}
    assert shown["device"] == {"value": "cpu", "origin": "CARL_DEVICE"}
    assert "CARL_DEVICE sets it too" in carl("config", "set", "device", "mps").err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["provider", "olama"], "Did you mean ollama"),
        (["device", "gpu"], "cuda:N"),
        (["devise", "cpu"], "Did you mean device"),
        (["max_budget_usd", "lots"], "dollars"),
        (["base_url", "http://host:port"], "HOST:PORT"),
        (["training.steps", "3"], "carl.yaml"),
        (["device"], "--unset"),
        (["device", "cpu", "--project"], "carl project init"),
        (["api_key", f"{KEY}-1"], "carl secret set"),
        ([f"ANTHROPIC_API_KEY={KEY}-2"], "carl secret set"),
        (["base_url", f"https://example.invalid/v1?k={KEY}-3"], "carl secret set"),
        (["chat_model", "sk-ant-api03-" + "aB3" * 12], "carl secret set"),
    ],
)
def test_set_refuses(carl, words, said):
    done = carl("config", "set", *words)
    assert (done.code, said in done.err, KEY in done.err) == (2, True, False)
    assert not users_file().exists()
    assert saved_anywhere(KEY) == []


def test_a_bad_file_is_shown_and_mended(carl):
    users_file().write_text('tool_timeout = "soon"\ncolour = 1\n[provider]\nname = "x"\n')
    assert "colour" in carl("config", "show").out
    carl("config", "set", "colour", "--unset")
    shown = carl("config", "show", "--json")
    assert (shown.code, len(shown.json["problems"])) == (2, 2)
    carl("config", "set", "tool_timeout", "5")
    carl("config", "set", "provider", "local")
    assert carl("config", "show").code == 0
    users_file().write_text("device = cpu")
    assert "line 1" in carl("config", "set", "device", "cpu").err
    assert users_file().read_text() == "device = cpu"


def test_a_project_value_changes_no_standing(carl, scratch, agent):
    put("carl.yaml", "")
    assert not agent().call("config.show")["project_file_ignored"]
    assert (
        "until this folder is trusted" in carl("config", "set", "provider", "vllm", "--project").err
    )
    assert trust.standing(scratch) == "untrusted"
    assert "is ignored" in carl("config", "show").out
    carl("trust", "acknowledge")
    carl("config", "set", "provider", "ollama", "--project")
    assert carl("config", "show", "--json").json["settings"]["provider"]["value"] == "ollama"
    put(".carl/hooks.toml", HOOKS)
    carl("config", "set", "provider", "local", "--project")
    assert trust.standing(scratch) == "changed"


def test_a_projects_link_is_not_written_through(carl, scratch):
    (scratch / ".carl").symlink_to(users_file().parent)
    assert "leads out" in carl("config", "set", "provider", "vllm", "--project").err
    assert not users_file().exists()


def test_trust_says_what_it_loads_and_what_changed(carl, agent):
    put(".carl/settings.toml", 'chat_model = "\\u001b[2J[red]x"')
    put("AGENTS.md", "Be brief.")
    assert carl("trust", "acknowledge", "--json").json["trusted"]
    put(".carl/hooks.toml", HOOKS)
    status = agent().call("trust.status")
    assert (status["standing"], status["changed"]) == ("changed", [".carl/hooks.toml"])
    shown = carl("trust", "status").out
    assert "before train, runs as you: python 'check it.py'" in shown
    assert "AGENTS.md" in shown
    assert "\\x1b[2J[red]x" in shown
    put(".carl/hooks.toml", "[[before")
    assert "can't be shown" in carl("trust", "status").out


def test_disable_enable_and_reset(carl, scratch, tmp_path):
    carl("trust", "acknowledge")
    trust.acknowledge(tmp_path)
    assert "EVERY folder" in carl("trust", "disable").out
    assert trust.is_trusted(scratch / "any")
    assert carl("trust", "enable", "--json").json["standing"] == "trusted"
    assert carl("trust", "reset", "--json").json["standing"] == "untrusted"
    assert trust.is_trusted(tmp_path)
    carl("trust", "disable")
    carl("trust", "reset", "--all")
    assert not trust.is_trusted(tmp_path)


@pytest.mark.parametrize("name", ["init", "config.set", "trust.acknowledge", "trust.disable"])
def test_an_agent_cannot_change_the_setup(agent, name):
    with pytest.raises(Refused, match="may not call"):
        agent(approve=True).call(name)
