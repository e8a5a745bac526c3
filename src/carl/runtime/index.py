"""Every operation by name. Its module is imported only when it is asked for."""

from importlib import import_module
from typing import NamedTuple

from carl.runtime.operation import Effect, Operation
from carl_core.errors import nearest
from carl_core.steps import SchemaError


class Entry(NamedTuple):
    package: str
    attribute: str
    summary: str
    command: bool = True
    """False for one that is of no use in a process that ends at once."""
    effect: Effect | None = None
    """Tells whom to offer it to, without importing it. `govern` means only to the person."""

    @property
    def for_agents(self) -> bool:
        return self.effect != "govern"


def _access(attribute: str, summary: str, effect: Effect | None = None) -> Entry:
    return Entry("runtime.access", attribute, summary, effect=effect)


def _personal(package: str, attribute: str, summary: str) -> Entry:
    return Entry(package, attribute, summary, effect="govern")


def _sweep(attribute: str, summary: str) -> Entry:
    return Entry("research.sweeps", attribute, summary)


def _code(attribute: str, summary: str) -> Entry:
    return Entry("agent.code", attribute, summary)


def _proposal(attribute: str, summary: str) -> Entry:
    return Entry("train.proposals", attribute, summary)


def _admin(attribute: str, summary: str) -> Entry:
    return _personal("bridges.camp", attribute, summary)


def _job(attribute: str, summary: str) -> Entry:
    return Entry("train.managed", attribute, summary)


def _deploying(attribute: str, summary: str) -> Entry:
    return Entry("evolution.deploying", attribute, summary)


def _browser(attribute: str, summary: str, *, command: bool = True) -> Entry:
    return Entry("handles.browser", attribute, summary, command)


def _genome(attribute: str, summary: str, part: str = "") -> Entry:
    return Entry(f"genome.{part}" if part else "genome", attribute, summary)


OPERATIONS = {
    "ask": _personal("agent", "ask", "Give the chat agent one turn, and print its answer."),
    "init": _personal("workspace", "init", "Set up a provider, extras, consent and a sample."),
    "env": Entry("workspace", "env", "Write a carl.yaml from a few answers."),
    "demo": Entry("train", "demo", "Post-train a small model on a bundled task. No key, no GPU."),
    "train": Entry("train", "train", "Train a model, then check on held-out rows that it helped."),
    "backends": Entry("train.backends", "backends", "List the trainers, and how to get each."),
    "slime-schema": Entry("train.backends.slime", "schema", "Print slime's options as a schema."),
    "data.check": Entry("data", "check", "Show what CARL makes of a dataset, and what it drops."),
    "data.convert": Entry("data", "convert", "Write a dataset's rows in the canonical shape."),
    "data.curate": Entry("data.curation", "curate", "Filter, de-duplicate and redact a dataset."),
    "data.augment": Entry("research.failures", "augment", "Keep new rows aimed at dev failures."),
    "eval.run": Entry("evals", "run_eval", "Score a run, an adapter or any model on a dataset."),
    "eval.score": Entry("evals", "score", "Score a file of completions against their answers."),
    "eval.compare": Entry("evals", "compare", "Say whether one set of scores beats another."),
    "eval.failures": Entry("research.failures", "failures", "Cluster a run's dev-set failures."),
    "eval.review": Entry("evals.judging", "review", "Settle the rows that a judge is in doubt on."),
    "eval.inspect": Entry("evals.inspecting", "inspect", "Run an Inspect task on a run's model."),
    "eval.gate": Entry("evals.gating", "gate", "For a pull request: exit 3 on a regression."),
    "eval.agent": _personal("autonomy.suite", "evaluate", "Score the chat agent on a task suite."),
    "observe": Entry("evals.observing", "observe", "Draw a run's curves, and say what they mean."),
    "optimize": Entry("research.optimizing", "optimize", "Make a config faster, and no worse."),
    "infer": Entry("ship", "infer", "Ask a run's model something, and watch it answer."),
    "export": Entry("ship", "export", "Write a run as an adapter, a merged model or GGUF."),
    "push": Entry("ship", "push", "Upload a run to the Hugging Face Hub, with a model card."),
    "run.list": Entry("runtime", "list_runs", "List runs, newest first."),
    "run.show": Entry("runtime", "show_run", "Show a run's status, result and warnings."),
    "run.logs": Entry("train.compute", "run_logs", "Print a run's log."),
    "run.status": Entry("train.compute", "run_status", "Say where a run and its job stand now."),
    "run.stop": Entry("train.compute", "stop_run", "Stop a run so that it can be resumed."),
    "run.wait": Entry("runtime", "wait_for_run", "Watch a run until it ends, and show its result."),
    "run.diff": Entry("evals.reporting", "diff", "Show how two runs differ, and where they part."),
    "run.report": Entry("evals.reporting", "report", "Write a run as one HTML page."),
    "run.layers": Entry("evals.reporting", "layers", "Probe what a model's layers do."),
    # Coherence.
    "resonant.fit": Entry("train.resonants", "fit", "Fit a head that predicts reward."),
    "resonant.list": Entry("train.resonants", "list_resonants", "List resonants, newest first."),
    "resonant.eval": Entry("train.resonants", "evaluate", "Try a resonant on a run, or a point."),
    "resonant.compose": Entry("train.resonants", "compose", "Join two resonants into one."),
    "adapt": Entry("train.adapting", "adapt", "Update a copy of an adapter at test time."),
    # The library.
    "genome.add": _genome("add", "Keep a run's adapter, or a file, with its provenance."),
    "genome.list": _genome("list_artifacts", "List the artifacts in use, newest first."),
    "genome.show": _genome("show", "Show an artifact's provenance, outcome and history."),
    "genome.lineage": _genome("lineage", "Show what an artifact came from, and led to."),
    "genome.verify": _genome("verify", "Check artifacts against their hashes."),
    "genome.adopt": _genome("adopt", "Mark an artifact as one that you rely on."),
    "genome.archive": _genome("archive", "Pack an artifact away."),
    "genome.retire": _genome("retire", "End an artifact's use, and name its successor."),
    "genome.rollback": _genome("rollback", "Go back to an artifact's earlier version."),
    "genome.pin": _genome("pin", "Keep an adapter in a server's memory."),
    "genome.export": _genome("export", "Copy an artifact's files out of the library."),
    "genome.gc": _personal("genome", "gc", "Delete retired artifacts' files, and pack old ones."),
    "genome.import": _genome("import_adapter", "Take in an adapter, or extract one.", "foundry"),
    "genome.compose": _genome("compose", "Blend adapters, and compare the blend.", "foundry"),
    "genome.recall": _genome("recall", "Rank the artifacts that suit a task.", "recalling"),
    "genome.rate": _genome("rate", "Say how an artifact did.", "recalling"),
    "genome.weights": _genome("weights", "Show, set or reset the weights of recall.", "recalling"),
    "serve": _personal(
        "genome.serving", "serve", "Serve a model and its adapters, by OpenAI's API."
    ),
    "genome.traffic": _personal("genome.refining", "traffic", "Show or clear the kept traffic."),
    "genome.feedback": _personal("genome.refining", "feedback", "Say how good an answer was."),
    "genome.refine": _genome("refine", "Train an adapter on its good answers.", "refining"),
    "genome.publish": _genome("publish", "Offer an artifact at a camp or in a folder.", "sharing"),
    "genome.search": _genome("search", "Search what peers have published.", "sharing"),
    "genome.pull": _genome("pull", "Fetch a peer's artifact, and check it.", "sharing"),
    "genome.peers": _genome("peers", "List, add or drop peers, with their trust.", "sharing"),
    "resonant.publish": _genome("publish_resonant", "Offer a resonant to peers.", "sharing"),
    "governor.status": Entry("runtime.governor", "status", "Show the machine, and its limits now."),
    "governor.pin": _personal(
        "runtime.governor", "pin", "Hold the governor at a policy or a step."
    ),
    # Research.
    "research.sweep.create": _sweep("create", "Fix an anchor, and lock its test rows and scorer."),
    "research.sweep.add": _sweep("add", "Add a row that changes one thing."),
    "research.sweep.list": _sweep("list_rows", "List a sweep's rows."),
    "research.sweep.next": _sweep("next_step", "Say what a sweep needs next."),
    "research.sweep.execute": _sweep("execute", "Train what hasn't run, with each seed."),
    "research.sweep.decide": _sweep("decide", "Keep, reject or defer each row, or overrule one."),
    "research.sweep.validate": _sweep("validate", "Check a sweep's files, and its isolation."),
    "research.sweep.render": _sweep("render", "Show the results, and write matrix.md."),
    "research.sweep.promote": _sweep("promote", "Finish a sweep with a kept row's config."),
    "research.sweep.audit": _sweep("audit", "Rank a sweep's runs by instability."),
    "research.audit": Entry("research", "audit", "Rank the project's runs by instability."),
    "research.tune": Entry("research.tuning", "tune", "Search hyperparameters, and test the best."),
    # Evolving prompts.
    "evolve.run": Entry("evolution", "run", "Search for a better prompt, and test the best."),
    "evolve.list": Entry("evolution", "list_evolutions", "List evolutions, newest first."),
    "evolve.show": Entry("evolution", "show", "Show the diff, the comparison and the frontier."),
    "evolve.targets": Entry("evolution", "targets", "List the prompts that can be evolved."),
    "evolve.approve": _deploying("approve", "Deploy a better prompt, to all or to a share."),
    "evolve.reject": _deploying("reject", "Turn down a prompt that waits for approval."),
    "evolve.rollback": _deploying("rollback", "Go back to the prompt before a deployment."),
    # Setting up.
    "project.init": Entry("workspace", "init_project", "Make this folder a project."),
    "config.show": Entry("workspace", "show_config", "Show each setting, and where it is from."),
    "config.set": _personal("workspace", "set_config", "Change a setting."),
    "trust.status": Entry("workspace", "trust_status", "Say whether this folder is trusted."),
    "trust.acknowledge": _personal("workspace", "acknowledge", "Trust this folder."),
    "trust.enable": _personal("workspace", "enable_trust", "Ask before trusting a folder."),
    "trust.disable": _personal("workspace", "disable_trust", "Trust every folder, unasked."),
    "trust.reset": _personal("workspace", "reset_trust", "Stop trusting this folder, or all."),
    "doctor": Entry("workspace", "doctor", "Check the optional dependencies, and say how to mend."),
    "update": Entry("workspace", "update", "Report newer versions of the dependencies."),
    "completion": _personal(
        "workspace", "completion", "Set up Tab completion for bash, zsh or fish."
    ),
    # The chat agent.
    "status": _personal("agent", "status", "Show the project, the chat model and live runs."),
    "session.list": _personal("agent", "list_sessions", "List chat sessions, newest first."),
    "session.show": _personal("agent", "show_session", "Show a session's messages and cost."),
    "session.resume": _personal("agent", "resume_session", "Go on with a session."),
    "session.compact": _personal("agent", "compact_session", "Summarise a session's history."),
    "session.delete": _personal("agent", "delete_session", "Delete a session."),
    "file.list": Entry("agent.files", "list_files", "List the project's files."),
    "file.read": Entry("agent.files", "read", "Read lines of a text file in the project."),
    "file.search": Entry("agent.files", "search", "Find lines in the project's files."),
    "file.edit": Entry("agent.files", "edit", "Replace a piece of text in a project's file."),
    "file.write": Entry("agent.files", "write", "Write a whole text file in the project."),
    "context.ingest": Entry("agent.sources", "ingest", "Take in a document, repository or card."),
    "context.search": Entry("agent.sources", "search", "Search what has been ingested."),
    "context.list": Entry("agent.sources", "list_sources", "List what has been ingested."),
    "context.remove": Entry("agent.sources", "remove", "Drop something that was ingested."),
    "memory.recall": Entry("agent.memory", "recall", "Recall what is remembered about a subject."),
    "memory.remember": Entry("agent.memory", "remember", "Remember a fact for later."),
    "memory.list": Entry("agent.memory", "list_memories", "List memories, with their strength."),
    "memory.forget": Entry("agent.memory", "forget", "Forget a memory."),
    "commit": Entry("agent.rules", "commit", "Add a lesson to the house rules."),
    "rules": Entry("agent.rules", "show", "Show the house rules that apply here."),
    "hypothesize": Entry("agent.hypotheses", "hypothesize", "Write a config that tests an idea."),
    "skill.list": Entry("agent.skills", "list_skills", "List the skills that an agent can load."),
    "skill.load": Entry("agent.skills", "load", "Read a skill's instructions, or a file of it."),
    "code.start": _code("start", "Copy the project, to change its code there."),
    "code.read": _code("read", "Read lines of a file in the copy."),
    "code.search": _code("search", "Find lines in the copy's files."),
    "code.edit": _code("edit", "Replace a piece of text in a file of the copy."),
    "code.write": _code("write", "Write a whole text file in the copy."),
    "code.test": _code("run_tests", "Run the tests in the copy."),
    "code.diff": _code("diff", "Show what the copy changes, and how its tests stand."),
    "code.apply": _code("apply", "Bring the copy's changes into the project."),
    "code.list": _code("list_copies", "List the project's copies."),
    "code.discard": _code("discard", "Delete a copy."),
    # Work that goes on unattended.
    "queue.add": Entry("autonomy", "add", "Leave a sticky note."),
    "queue.list": Entry("autonomy", "list_notes", "List sticky notes, the next one first."),
    "queue.show": Entry("autonomy", "show", "Show what came of a note, or what it waits for."),
    "queue.status": Entry("autonomy", "status", "Count the sticky notes in each state."),
    "queue.cancel": Entry("autonomy", "cancel", "Take a sticky note off the queue."),
    "queue.retry": Entry("autonomy", "retry", "Go on with a note that failed or was cancelled."),
    "queue.clear": _personal("autonomy", "clear", "Archive the notes that have ended."),
    "queue.approve": _personal("autonomy", "approve", "Let a waiting note do what it asks."),
    "queue.reject": _personal("autonomy", "reject", "Refuse what a note asks, and say why."),
    "queue.answer": _personal("autonomy", "answer", "Answer a waiting note's question."),
    "queue.reply": Entry("autonomy", "reply", "Answer what your own A2A task asks.", False),
    "queue.hold": Entry("autonomy", "hold", "Leave a note that waits for a yes.", False, "govern"),
    "queue.proposals": _proposal("list_proposals", "List what evaluations suggest training next."),
    "queue.propose": _proposal("propose", "Propose a change to a run's config, with the reason."),
    "queue.dismiss": _proposal("dismiss", "Drop a training proposal."),
    "heartbeat.run": _personal("autonomy.heartbeat", "run", "Work the queue in the foreground."),
    "heartbeat.start": _personal(
        "autonomy.heartbeat", "start", "Work the queue in the background."
    ),
    "heartbeat.stop": _personal(
        "autonomy.heartbeat", "stop", "Stop working the queue. Nothing is lost."
    ),
    "heartbeat.status": Entry(
        "autonomy.heartbeat", "status", "Say whether the queue is being worked."
    ),
    # A team's camp.
    "camp.serve": _admin("serve", "Run a camp on this machine."),
    "camp.login": _personal("camp", "login", "Sign in to a camp."),
    "camp.logout": _personal("camp", "logout", "Sign out, and end the session there too."),
    "camp.account": Entry("camp", "account", "Show who you are at the camp."),
    "camp.credits": Entry("camp", "show_credits", "Show your org's credits, and what moved them."),
    "camp.buy": Entry("camp.buying", "buy", "Buy credits for your org, from your wallet."),
    "camp.repin": _personal("camp.entitlements", "repin", "Trust the camp's present keys."),
    "camp.activity": Entry("camp.forwarding", "activity", "Show what the org's agents did."),
    "camp.job.list": _job("list_jobs", "List managed training jobs."),
    "camp.job.status": _job("status", "Show a job, or wait for it."),
    "camp.job.logs": _job("logs", "Print a job's log."),
    "camp.job.cancel": _job("cancel", "Stop a job."),
    "camp.job.download": _job("download", "Fetch a finished job's run, with its adapter."),
    "camp.admin.org": _admin("org", "Make an org."),
    "camp.admin.member": _admin("member", "Add or remove a member, or make a new token for one."),
    "camp.admin.tier": _admin("tier", "Set the tier of an org, or of one member."),
    "camp.admin.grant": _admin("grant", "Give an entitlement whatever the tier, or take it back."),
    "camp.admin.credits": _admin("change_credits", "Add credits to an org, or take some."),
    "camp.admin.list": _admin("list_orgs", "Show the orgs, their members, grants and credits."),
    "camp.admin.rotate": _personal("bridges.camp.signing", "rotate", "Make a new signing key."),
    "camp.admin.sell": _personal("bridges.camp.selling", "sell", "Sell credits over x402."),
    "entitlements.show": Entry("camp.entitlements", "show", "Show your tier, and how fresh it is."),
    "contract.sign": Entry("camp.contracts", "sign", "Witness an agreement, by its hash."),
    "contract.verify": Entry("camp.contracts", "verify", "Check that a file was witnessed."),
    "contract.list": Entry("camp.contracts", "list_contracts", "List what has been witnessed."),
    # The wallet.
    "wallet.create": _personal("wallet", "create", "Make a wallet with a new key."),
    "wallet.import": _personal("wallet", "import_key", "Make a wallet from a key of yours."),
    "wallet.status": Entry("wallet", "status", "Show the address, the caps and what is left."),
    "wallet.lock": Entry("wallet", "lock", "Forget the passphrase."),
    "wallet.unlock": _personal("wallet", "unlock", "Keep the passphrase for a while."),
    "wallet.export": _personal("wallet", "export", "Write the key out, for a backup."),
    "wallet.history": Entry("wallet", "history", "List payments."),
    "wallet.pay": Entry("wallet", "pay", "Fetch a URL, and pay what it asks within the caps."),
    # Who may do what.
    "identity.show": _access("show_identity", "Say who you are, and what you may call."),
    "identity.list": _access("list_identities", "List the agents' identities."),
    "identity.issue": _access("issue", "Make an identity for an agent.", "govern"),
    "identity.delegate": _access("delegate", "As an agent, make a narrower identity.", "write"),
    "identity.revoke": _access("revoke_identity", "End an identity, and stop its work.", "govern"),
    "approval.list": _access("list_approvals", "Show what waits for approval."),
    "approval.approve": _access("approve", "Let one call through, once.", "approve"),
    "approval.reject": _access("reject", "Refuse a request, and say why.", "approve"),
    "allowance.list": _access("list_allowances", "Show what is left of each allowance."),
    "allowance.grant": _access("grant", "Give a session minutes or dollars.", "govern"),
    "allowance.revoke": _access("revoke_allowance", "Take an allowance back.", "govern"),
    "consent.show": _access("show_consent", "Show what you have agreed to."),
    "consent.set": _access("set_consent", "Turn a consent flag on or off.", "govern"),
    "ledger.policy.show": Entry("runtime.access.policy", "show", "Print the policy in force."),
    "ledger.policy.check": Entry("runtime.access.policy", "check", "Try a policy or a request."),
    "ledger.policy.set": Entry(
        "runtime.access.policy", "set_policy", "Put a Cedar policy in force.", effect="govern"
    ),
    "probe": Entry("probe", "probe", "Try to get past the gate, as an agent.", effect="govern"),
    "trace.list": Entry("runtime", "list_steps", "List the latest steps."),
    "trace.show": Entry("runtime", "show_step", "Show a step, with those taken within it."),
    "trace.trajectories": _personal(
        "agent.trajectories", "trajectories", "List agents' turns and tasks, or show one."
    ),
    "trace.export": _personal("agent.trajectories", "export", "Write agents' work as a dataset."),
    # The ledger.
    "ledger.status": Entry("runtime.ledger", "status", "Show the ledger's size, key and head."),
    "ledger.show": Entry("runtime.ledger", "show", "List the latest blocks, or show one."),
    "ledger.verify": Entry("runtime.ledger", "verify", "Check the ledger, or an export of one."),
    "ledger.export": Entry("runtime.ledger", "export", "Write the ledger for others to verify."),
    "ledger.replay": Entry("camp.forwarding", "replay", "Send the camp the blocks that it lacks."),
    # Sentinels.
    "claim.check": Entry("runtime.sentinels", "check", "Check a claim against its evidence."),
    "claim.require": Entry(
        "runtime.sentinels", "require", "Say what a session's claims must show.", effect="govern"
    ),
    "claim.show": Entry("runtime.sentinels", "show", "Show what a session's claims must show."),
    # Data and secret handles.
    "handle.open": Entry("handles.data", "open_data", "Make a handle for a file, a URL or bytes."),
    "handle.read": Entry("handles.data", "read", "Read a range, as text, base64 or JSON."),
    "handle.head": Entry("handles.data", "head", "Read the first lines or bytes."),
    "handle.tail": Entry("handles.data", "tail", "Read the last lines or bytes."),
    "handle.gzip": Entry("handles.data", "gzip", "Compress a handle's bytes into a new handle."),
    "handle.gunzip": Entry("handles.data", "gunzip", "Unpack a handle's bytes into a new handle."),
    "handle.digest": Entry("handles.data", "digest", "Hash a handle's bytes."),
    "handle.write": Entry("handles.data", "write", "Write a handle's bytes to a file."),
    "handle.describe": Entry("handles.data", "describe", "Show a handle's source, size and type."),
    "handle.list": Entry("handles.data", "list_handles", "List data handles, newest first."),
    "handle.revoke": Entry("handles.data", "revoke", "End a handle, and delete what it stored."),
    "secret.set": Entry(
        "handles.secrets", "set_secret", "Store a secret from stdin or a prompt.", effect="govern"
    ),
    "secret.list": Entry("handles.secrets", "list_secrets", "List secrets, never their values."),
    "secret.revoke": Entry("handles.secrets", "revoke", "End a secret's use.", effect="govern"),
    "secret.mint": Entry("handles.secrets", "mint", "Make a random secret that nobody is shown."),
    "secret.copy": Entry("handles.secrets", "copy", "Put a secret on the clipboard for a while."),
    # Process handles.
    "process.run": Entry("handles.processes", "run", "Run a program within limits, and wait."),
    "process.spawn": Entry("handles.processes", "spawn", "Start a program, and return.", False),
    "process.poll": Entry("handles.processes", "poll", "Show a process and its output.", False),
    "process.wait": Entry("handles.processes", "wait", "Wait for a process to end.", False),
    "process.stop": Entry("handles.processes", "stop", "End a process and its children.", False),
    "process.list": Entry("handles.processes", "list_processes", "List processes.", False),
    # Pages.
    "browser.open": _browser("open_page", "Open a web page in a browser."),
    "browser.navigate": _browser("navigate", "Go to another address, or back or forward."),
    "browser.click": _browser("click", "Click something on a page."),
    "browser.type": _browser("type_text", "Type text into a field."),
    "browser.type-secret": _browser("type_secret", "Type a stored secret, on its own site only."),
    "browser.keys": _browser("keys", "Press keys."),
    "browser.scroll": _browser("scroll", "Scroll a page."),
    "browser.screenshot": _browser("screenshot", "Take a picture of a page."),
    "browser.text": _browser("text", "Read a page's text, with personal data redacted."),
    "browser.list": _browser("list_pages", "List the open pages."),
    "browser.close": _browser("close", "Close a page."),
    "browser.computer": _browser("computer", "Do a computer-use action on a page.", command=False),
    # Other agents.
    "mcp.serve": Entry("bridges.mcp", "serve", "Offer the operations over MCP.", effect="govern"),
    "mcp.add": _personal("agent.servers", "add", "Give the agent another MCP server's tools."),
    "mcp.list": Entry("agent.servers", "list_servers", "List the MCP servers, and their tools."),
    "mcp.remove": _personal("agent.servers", "remove", "Take a server's tools away again."),
    "mcp.call": Entry("agent.servers", "call", "Call a tool of an MCP server."),
    "agent.serve": _personal("bridges.a2a", "serve", "Take tasks over A2A, as sticky notes."),
    "agent.send": Entry("bridges.a2a", "send", "Give another agent a task, over A2A."),
    "agent.register": Entry("bridges.a2a", "register", "Keep a card, and publish it if signed in."),
    "agent.list": Entry("bridges.a2a", "list_cards", "List agents' cards."),
    "agent.publish": Entry("bridges.a2a", "publish", "Offer a card to your camp."),
    "agent.remove": _personal("bridges.a2a", "remove", "Forget a card, or take it off your camp."),
    "host.call": Entry("bridges.hosts", "call", "Govern a call of another host's tool.", False),
    # Watching.
    "presence": Entry("runtime.watching", "presence", "Show how coherent recent steps are."),
    "metrics.serve": Entry(
        "runtime.watching", "serve_metrics", "Serve metrics for Prometheus.", effect="govern"
    ),
}

GROUPS = {
    "data": "Check, convert and curate datasets.",
    "eval": "Score models and completions, and compare the scores.",
    "research": "Find out which change helped, and tune hyperparameters.",
    "research.sweep": "Hold one run fixed, and try one change in each row.",
    "evolve": "Improve a prompt from its failures, and deploy a better one.",
    "resonant": "Fit and try the heads of the eml reward.",
    "genome": "Keep adapters with their provenance, and find the right one.",
    "governor": "Fit caches and concurrency to the machine.",
    "project": "Start a project.",
    "config": "Show and change settings.",
    "trust": "Say which folders may instruct the agent.",
    "session": "List, resume and delete chat sessions.",
    "file": "Read, search and edit the project's files, as the agent does.",
    "context": "Give the agent documents to search.",
    "memory": "See and change what the agent remembers.",
    "skill": "See the instructions that an agent loads on demand.",
    "code": "Change code in a copy of the project, test it, and see the diff.",
    "queue": "Leave sticky notes, and read what came of them.",
    "heartbeat": "Work the queue of sticky notes, attended or not.",
    "camp": "Serve a team's camp, or use one.",
    "camp.admin": "On the camp's machine: orgs, members, credits and keys.",
    "camp.job": "Follow the jobs of `carl train --managed`.",
    "entitlements": "See what a camp lets you use.",
    "contract": "Witness agreements in the ledger.",
    "wallet": "Pay for things over x402, within hard caps.",
    "claim": "Check what an agent says it did.",
    "metrics": "Let Prometheus watch steps, runs and coherence.",
    "process": "Run a program with a time limit, in a sandbox if need be.",
    "run": "List, inspect and stop runs.",
    "browser": "Open web pages, and work in them.",
    "mcp": "Offer CARL's tools over MCP, or use another server's.",
    "agent": "Take tasks from other agents over A2A, and send them.",
    "host": "Govern the tools of another agent's host.",
    "handle": "Work with files, downloads and bytes, a piece at a time.",
    "secret": "Store secrets, and use them without showing them.",
    "identity": "Make, narrow and end agents' identities.",
    "approval": "Answer agents' requests.",
    "allowance": "Let an agent work without asking, within a limit.",
    "consent": "Say what may be kept, and what may leave this machine.",
    "trace": "Read the steps that operations leave.",
    "ledger": "Read, verify and export the signed record of what was done.",
    "ledger.policy": "Show, try and set the rules.",
}


def require_known(name: str) -> None:
    if name not in OPERATIONS:
        raise SchemaError(
            "carl.usage.unknown_command",
            f"There is no operation '{name}'.",
            f"Did you mean '{nearest(name, OPERATIONS, cutoff=0)}'?",
        )


def load(name: str) -> Operation:
    require_known(name)
    entry = OPERATIONS[name]
    found: Operation = getattr(import_module(f"carl.{entry.package}.operations"), entry.attribute)
    return found
