"""`carl train --managed`: from a config to a job, and from the job to a run."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from carl.camp import session as sessions
from carl.camp.client import ONCE, Client
from carl.data.sources import reading
from carl.runtime.journal import RESULT_KEYS
from carl.runtime.operation import Context, Event, Use
from carl.train.managed import downloading, following, offers, packing, screening, wire
from carl.train.managed.following import understood
from carl.train.managed.receipts import Receipt
from carl.train.managed.references import references, refuse_local_features
from carl.train.managed.wire import JOBS, PIECE, Job, Jobs, Submission, Terms, Wanted, digest_of
from carl.train.planning import outline
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError, Refused
from carl_core.hashing import hash_value
from carl_core.retry import Backoff, Transient, retry
from carl_core.steps import new_id

Result = dict[str, Any]
LOCAL_ONLY = ("resume", "from_queue", "proposal", "device")
UPLOADING = Backoff(attempts=6, first=0.5, longest=60)


def refuse_local_flags(arguments: Mapping[str, Any]) -> None:
    if given := [name for name in LOCAL_ONLY if arguments[name] not in (None, False)]:
        raise InputError(
            "carl.usage.invalid",
            f"--{given[0].replace('_', '-')} can't be used with --managed.",
            "A camp trains a config from its start, on the device that its admin chose.",
        )


def uses(config: Config, *, dry_run: bool) -> Iterator[Use]:
    """No `exec` and no `train`: neither happens on this machine."""
    refuse_local_features(config)
    yield (camp := sessions.require().use(entitlement="managed_training"))
    yield from reading(*config.sources())
    for kind, name in references(config):
        if kind == "code":
            yield from (Use("read", file) for file in packing.with_imports(Path(name)))
    if not dry_run:
        yield from (Use("publish", host=camp.host), Use("spend", host=camp.host), Use("write"))


def preview(allowed: Callable[[Use], bool]) -> str:
    session = sessions.require()
    line = f"# Its model, data and code go to {session.url}, to be trained there."
    if not allowed(session.use(entitlement="managed_training")):
        return line
    try:
        with Client(session, timeout=5, backoff=ONCE) as camp:
            return f"{line}\n# {_price(_terms(camp), session.org)}"
    except CarlError as error:
        return f"{line}\n# The price isn't known: {error.message}"


def train(context: Context, config: Config, *, dry_run: bool, detach: bool) -> Result:
    with Client(poll=context.poll) as camp:
        key = hash_value([camp.session.account, context.call_id or new_id()])
        if dry_run:
            return _dry_run(camp, context, config)
        # Its files may have changed since a call that was cut off, and it is the same call still.
        sent = understood(Jobs, camp.get(JOBS, key=key)).jobs if context.call_id else []
        job = sent[0] if sent else _submit(camp, context, config, key)
        if detach:
            return dict.fromkeys(RESULT_KEYS) | {"warnings": []} | job.model_dump()
        with following.leaving(job):
            return downloading.fetch(camp, context, following.watch(camp, context, job))


def _prepared(context: Context, given: Config) -> tuple[Result, packing.Parcel, dict[str, Any]]:
    """The config as it is sent, its files and their hashes. No request has been made yet."""
    context.emit(Event("activity", "Reading the data"))
    there, parcel = packing.pack(given)
    # Hashed first, so that a file which is changed after its screening isn't sent.
    files = parcel.hashed(context.poll)
    config = there.model_dump(mode="json", exclude_unset=True)
    wire.require_text(config)
    screening.refuse_token(config, parcel, context.poll)
    # A mistake in the data shows here, before anything is paid for.
    return config | {"name": outline(given, context.poll)[0].name}, parcel, files


def _terms(camp: Client) -> Terms:
    return understood(Terms, camp.get(f"{JOBS}/terms"))


def _price(terms: Terms, org: str) -> str:
    return f"Price: {terms.price} credits, returned if the job fails. {org} has {terms.credits}."


def _objections(
    terms: Terms, config: Config, parcel: packing.Parcel, org: str
) -> Iterator[CarlError]:
    """The camp decides. This saves sending it what it won't take."""
    try:
        offers.refuse_unoffered(config, terms.backends, terms.devices)
    except InputError as error:
        yield error
    if "code" in parcel.kinds.values() and not terms.runs_python:
        yield Refused(
            "carl.gate.tier_required",
            "The config has a Python reward or scorer, and you lack python_rewards.",
            f"The camp's admin can run `carl camp admin grant {org} python_rewards`.",
        )
    if parcel.size > terms.largest_bytes:
        yield InputError(
            "carl.camp.too_large",
            f"The job's files hold {parcel.size:,} bytes; the camp takes {terms.largest_bytes:,}.",
            "Give the model as a Hub id, or send less data.",
        )
    if terms.credits < terms.price:
        yield Refused(
            "carl.budget.insufficient_credits",
            f"That takes {terms.price} credits, and the org has {terms.credits}.",
            "The camp's admin adds some with `carl camp admin credits`; or try `carl camp buy`.",
        )


def _dry_run(camp: Client, context: Context, given: Config) -> Result:
    """It asks the price, and sends nothing."""
    (config, parcel, _), terms = _prepared(context, given), _terms(camp)
    objections = _objections(terms, given, parcel, camp.session.org)
    return dict.fromkeys((*RESULT_KEYS, "job_id", "estimate", "proposal")) | {
        "status": "dry_run",
        "warnings": [{"code": it.code, "message": f"{it.message} {it.hint}"} for it in objections],
        "summary": [
            *(f"Sends: {each}" for each in dict.fromkeys(parcel.paths.values())),
            f"To {camp.url}: {len(parcel.paths)} files, {parcel.size:,} bytes",
            _price(terms, camp.session.org),
            f"Jobs ahead: {terms.ahead}",
            f"Backends there: {', '.join(terms.backends)}; devices for a job: {terms.devices}",
        ],
        "config": given.model_dump(mode="json", exclude_unset=True) | {"name": config["name"]},
        "uploads": [*map(str, parcel.paths.values())],
        "bytes": parcel.size,
        "price": terms.price,
        "credits": terms.credits,
        "backends": terms.backends,
        "devices": terms.devices,
    }


def _submit(camp: Client, context: Context, given: Config, key: str) -> Job:
    (config, parcel, files), terms = _prepared(context, given), _terms(camp)
    context.emit(Event("info", _price(terms, camp.session.org)))
    for objection in _objections(terms, given, parcel, camp.session.org):
        raise objection
    submission = Submission(config=config, files=files, price=terms.price)
    body = submission.model_dump(mode="json")
    _upload(camp, context, submission, parcel, understood(Wanted, camp.post(f"{JOBS}/check", body)))
    step_ids = [*filter(None, [context.chain.parent])]
    receipt = Receipt(parcel.spellings, context.principal.session, context.call_id, step_ids)
    receipt.keep(camp.session, key)
    context.poll()
    try:
        job = understood(Job, retry(lambda: camp.post(JOBS, body, key), UPLOADING, context.poll))
    except Transient as error:
        error.hint = "It may have taken the job. Look at `carl camp job list` before you try again."
        raise
    context.emit(Event("info", f"Job {job.job_id} is at {camp.url}.", {"job_id": job.job_id}))
    return job


def _upload(
    camp: Client, context: Context, submission: Submission, parcel: packing.Parcel, wanted: Wanted
) -> None:
    missing = set(wanted.missing)
    places = {
        digest: (parcel.paths[name], at * PIECE)
        for name, file in submission.files.items()
        for at, digest in enumerate(file.pieces)
        if digest in missing
    }
    for done, (digest, (path, start)) in enumerate(places.items()):
        context.poll()
        if done % 25 == 0:
            context.emit(Event("activity", f"Uploading: {done}/{len(places)} pieces"))
        with path.open("rb") as file:
            file.seek(start)
            if digest_of(piece := file.read(PIECE)) != digest:
                raise packing.changed(path)
        send = partial(camp.send, "PUT", f"{JOBS}/pieces/{digest}", content=piece)
        camp.answer_of(retry(send, UPLOADING, context.poll))
