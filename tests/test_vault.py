"""The one shape of a handle, in memory and in the database."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from carl.handles.table import Table
from carl_core.errors import CarlError
from carl_core.steps import Chain
from carl_core.vault import REMEMBERED_SECONDS, Holder, MemoryStore, Vault

VALUE = {"text": "an ordinary phrase"}


@pytest.fixture(params=["memory", "table"])
def it(request):
    it = SimpleNamespace(now=1000.0, steps=[], released=[])
    store = MemoryStore() if request.param == "memory" else Table("thing")
    it.vault = Vault("thing", store, release=it.released.append, clock=lambda: it.now)
    chain = Chain(keep=it.steps.append)
    it.ann, it.bob = Holder("ann", chain), Holder("bob", chain)
    it.person = Holder("person", chain, may_use_any=True)
    it.put = lambda who=it.ann, ttl=60, **more: it.vault.put(VALUE, who, ttl=ttl, **more).ref
    return it


def refusal(call, *arguments):
    with pytest.raises(CarlError) as caught:
        call(*arguments)
    return caught.value.code.removeprefix("carl.handle.")


def test_each_use_is_a_step_that_never_holds_the_value(it):
    ref, revoked = it.put(), it.put()
    it.vault.revoke(revoked, it.ann)
    it.steps.clear()
    assert it.vault.use(ref, it.ann, "x") == it.vault.use(ref, it.person, "x") == VALUE
    assert refusal(it.vault.use, ref, it.bob, "x") == "not_yours"
    assert refusal(it.vault.use, revoked, it.ann, "x") == "revoked"
    assert refusal(it.vault.use, "thing_x", it.ann, "x") == "not_found"
    it.now += 60
    assert refusal(it.vault.use, ref, it.ann, "x") == "expired"
    assert [s.outcome for s in it.steps] == ["ok", "ok", "denied", "denied", "error", "denied"]
    handle = it.vault.find(it.put(), it.ann)
    assert "phrase" not in json.dumps([s.to_dict() for s in it.steps]) + f"{handle}"
    assert "phrase" not in str(handle.to_dict())


def test_prefixes_and_lists_give_nobody_elses_away(it):
    first, second, bobs = it.put(), it.put(), it.put(it.bob)
    assert it.vault.find(first[:-8], it.ann).ref == first
    assert it.vault.find("last", it.ann).ref == second
    assert refusal(it.vault.find, "thing_", it.ann) == "ambiguous"
    assert refusal(it.vault.find, first[:-8], it.bob) == "not_found"
    assert refusal(it.vault.find, "", it.bob) == "not_found"
    assert [each.ref for each in it.vault.handles(it.bob)] == [bobs]


def test_a_shared_handle_is_anyones_to_use_and_only_its_owners_to_revoke(it):
    ref = it.put(shared=True)
    assert it.vault.use(ref, it.bob, "x") == VALUE
    assert refusal(it.vault.revoke, ref, it.bob) == "not_yours"
    assert it.vault.revoke(ref, it.person).revoked


def test_a_value_is_released_once_however_many_end_it(it):
    refs = [it.put() for _ in range(5)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda ref: it.vault.revoke(ref, it.ann), sorted(refs * 4)))
    it.vault.update(refs[0], VALUE)
    it.now += 61
    it.vault.close()
    assert it.released == [VALUE] * 5
    assert it.vault.find(refs[0], it.ann).value is None


def test_what_expires_is_released_and_at_last_forgotten(it):
    ref, lasting = it.put(), it.put(ttl=None)
    it.now += 60
    it.vault.use(lasting, it.ann, "x")
    assert it.released == [VALUE]
    assert it.vault.revoke(ref, it.ann).state(it.now) == "expired"
    it.now += REMEMBERED_SECONDS + 1
    it.vault.revoke(lasting, it.ann)
    assert refusal(it.vault.find, ref, it.ann) == "not_found"


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf")])
def test_a_time_to_live_must_make_sense(ttl):
    with pytest.raises(CarlError, match="time to live"):
        Vault("thing").put(1, Holder("ann"), ttl=ttl)


def test_a_live_thing_is_released_with_nobody_asking():
    released = threading.Event()
    Vault("thing", release=threading.Event.set, live=True).put(released, Holder("ann"), ttl=0.01)
    assert released.wait(30)


def test_a_failed_release_reaches_whoever_revoked_but_not_a_bystander(caplog):
    vault, ann = Vault("thing", release=lambda value: 1 / 0), Holder("ann")
    with pytest.raises(ZeroDivisionError):
        vault.revoke(vault.put(1, ann, ttl=None).ref, ann)
    vault.put(1, ann, ttl=None)
    vault.close()
    assert "was not released" in caplog.text
