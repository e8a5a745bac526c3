"""No order of work, failures and retries spends past a cap, or pays for one thing twice."""

import json
import math
import time
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from carl.bridges.camp import accounts, credits, idempotency
from carl.bridges.camp.jobs import records
from carl.bridges.camp.store import Camp
from carl.runtime.access import allowances
from carl.runtime.journal import Journal
from carl.runtime.operation import Context, Use
from carl.runtime.runs import Run
from carl.train import spending
from carl.train.managed.wire import Submission
from carl.wallet import payments
from carl.wallet.caps import Amounts
from carl_core.errors import CarlError
from tests.properties import afresh, examples, refusal
from tests.test_spending import config


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.patch = self.stack.enter_context(afresh())

    def teardown(self):
        self.stack.close()


def dollars(most, places):
    return st.decimals(Decimal(10) ** -places, most, places=places)


class PaidCompute(Machine):
    """`billed` is what a service would really take, in exact fractions."""

    @initialize(limit=dollars(20, 2))
    def begin(self, limit):
        (run := Run(Path.cwd())).begin()
        self.run, self.journal, self.limit = run, Journal(run, Context()), limit
        self.billed, self.from_allowance, self.stale = Fraction(0), Decimal(0), None

    def config(self, **training):
        return config(max_usd=float(self.limit), **training)

    @rule(more=st.just(Decimal(0)) | dollars(5, 2))
    def resume(self, more):
        self.limit += more
        self.stale = None
        uses = [spending.use(self.config(), "host")]
        self.from_allowance += sum(
            each.dollars for each in spending.less_granted(uses, self.run, Context())
        )
        spending.record_grant(self.journal, uses)
        assert self.from_allowance <= self.limit

    @rule(
        price=dollars(30, 2) | dollars(3, 9),
        minutes=st.none() | st.integers(1, 90),
        beyond=st.sampled_from([0, 45, 120]),
        share=st.sampled_from([0, 0.3, 1]),
        settled=st.integers(0, 2),
        stale=st.booleans(),
    )
    def rent(self, price, minutes, beyond, share, settled, stale):
        """A crash leaves the bill unsettled, and a retry settles it twice."""
        settings = self.config(max_minutes=minutes)
        quote = spending.hourly("it", price, "a list", settings, self.run, beyond=beyond)
        if stale and self.stale:
            quote, price, beyond = self.stale
        self.stale = quote, price, beyond
        if refusal(spending.open_bill, self.journal, quote):
            assert spending.spent(self.run) + quote.most > self.limit
            return
        seconds = share * (quote.seconds + beyond)
        self.billed += Fraction(price) * math.ceil(seconds / 60) / 60
        for _ in range(settled):
            spending.settle(self.run, seconds)

    @rule(most=dollars(3, 2), amounts=st.lists(dollars(8, 2) | dollars(1, 9), max_size=4))
    def use_a_meter(self, most, amounts):
        """It may turn out to need more than was quoted."""
        quote = spending.metered("it", "a rate", most, self.config(), self.run)
        if not refusal(spending.open_bill, self.journal, quote):
            for amount in amounts:
                if not refusal(spending.charge, self.run, amount):
                    self.billed += Fraction(amount)

    @invariant()
    def the_record_is_between_the_bill_and_the_limit(self):
        assert self.billed <= spending.spent(self.run) <= self.limit


class Allowances(Machine):
    granted = Bundle("granted")

    def __init__(self):
        super().__init__()
        self.left, self.revoked = {}, set()

    @initialize(target=granted)
    def begin(self):
        return self.grant(2, Decimal(2))

    @rule(target=granted, minutes=st.integers(0, 2), amount=dollars(3, 0))
    def grant(self, minutes, amount):
        id = allowances.grant("one", ["spend", "exec"], minutes, amount).id
        self.left[id] = Counter(seconds=minutes * 60, micro=int(amount * 10**6))
        return id

    @rule(
        bills=st.lists(st.tuples(granted, dollars(2, 0) | dollars(1, 7)), min_size=1, max_size=3),
        program=st.tuples(granted, st.sampled_from([0, 30, 60, 61])),
    )
    def reserve_and_retry(self, bills, program):
        for _ in range(3):
            self.reserve(bills, program)

    def reserve(self, bills, program):
        """All or nothing, even where the uses draw on several."""
        charged = {Use("exec", seconds=program[1]): program[0]}
        costs = Counter({(program[0], "seconds"): program[1]})
        for host, (id, amount) in enumerate(bills):
            charged[Use("spend", host=str(host), dollars=amount)] = id
            costs[id, "micro"] += math.ceil(Fraction(amount) * 10**6)
        fits = not self.revoked & {*charged.values()} and all(
            not cost or cost <= self.left[id][unit] for (id, unit), cost in costs.items()
        )
        code = refusal(allowances.reserve, charged)
        assert code == (None if fits else "carl.budget.allowance_spent")
        for (id, unit), cost in costs.items():
            self.left[id][unit] -= cost * fits

    @rule(id=granted, seconds=st.sampled_from([1, 60]))
    def work(self, id, seconds):
        self.left[id]["seconds"] -= seconds
        may_go_on = self.left[id]["seconds"] > 0 and id not in self.revoked
        assert allowances.charge([id], seconds) == may_go_on

    @rule(id=granted)
    def revoke(self, id):
        allowances.revoke([id])
        self.revoked.add(id)

    @invariant()
    def what_is_left_is_as_counted(self):
        for it in allowances.granted():
            seconds, micro = it.seconds - it.seconds_used, it.microdollars - it.microdollars_used
            assert Counter(seconds=seconds, micro=micro) == self.left[it.id] and micro >= 0


class WalletCaps(Machine):
    """Over days, with several payments under way. test_properties_paying.py moves the money."""

    CAPS, HOUR = Amounts(daily=6, session=9), 3600

    def __init__(self):
        super().__init__()
        self.hours, self.dead, self.waiting, self.signed = 0, False, [], []
        start = time.time()
        self.now = lambda: start + self.hours * self.HOUR
        self.patch.setattr(payments, "time", SimpleNamespace(time=self.now))
        self.patch.setattr(payments, "has_ended", lambda process: self.dead)

    def totals(self, counted, sessions):
        day = sum(it.microdollars for it in counted if self.is_recent(it))
        own = (sum(it.microdollars for it in counted if each in it.sessions) for each in sessions)
        return Amounts(day, max(own))

    def is_recent(self, payment):
        return payment.status == "reserved" or self.now() - payment.time < 24 * self.HOUR

    @rule(
        amount=st.integers(1, 4),
        sessions=st.sampled_from(["A", "B", "CA"]),
        outcome=st.sampled_from(["refused", None, "paid", None]),
    )
    def reserve(self, amount, sessions, outcome):
        """Session C is within A."""
        id, own = str(time.monotonic_ns()), json.dumps([*sessions])
        payment = payments.Payment(id, self.now(), "reserved", id, "", "", own, amount, "", "", "")
        day, session = self.totals(self.waiting + self.signed, sessions)
        fits = day + amount <= self.CAPS.daily and session + amount <= self.CAPS.session
        assert (refusal(payments.reserve, payment, None, self.CAPS) is None) == fits
        self.waiting += [payment] * fits
        if outcome:
            self.send(outcome)

    @rule(outcome=st.sampled_from(["sent", "paid", "refused"]))
    def send(self, outcome):
        if self.waiting:
            sent = payments.change(self.waiting.pop(0), status="sent", time=self.now())
            self.signed.append(payments.change(sent, status=outcome))
            payments.let_go(sent.id)

    @rule()
    def decline(self):
        if self.waiting:
            payments.let_go(self.waiting.pop().id)

    @rule()
    def kill(self):
        self.dead = True
        payments.used("A")
        self.dead = False
        # Had a process only seemed dead, it must not sign for room that was given away.
        while self.waiting:
            taken = refusal(payments.change, self.waiting.pop(), status="sent")
            assert taken == "carl.wallet.taken_over"

    @rule(hours=st.sampled_from([1, 23, 24]))
    def wait(self, hours):
        self.hours += hours

    @invariant()
    def what_was_signed_is_counted_and_within_the_caps(self):
        assert payments.used("ABC") == self.totals(self.waiting + self.signed, "ABC")
        day, session = self.totals(self.signed, "ABC")
        assert day <= self.CAPS.daily and session <= self.CAPS.session


orgs, keys = st.sampled_from(["one", "two"]), st.sampled_from("abc")


class Credits(Machine):
    def __init__(self):
        super().__init__()
        self.camp = Camp.of(Context(), "camp", create=True)
        self.members, self.held, self.bought, self.jobs = {}, Counter(), set(), {}
        with self.camp.transaction() as db:
            for name in ("one", "two"):
                org = accounts.add_org(db, name, "PAID")
                self.members[name] = accounts.member(
                    db, accounts.add_member(db, org, "a", "member")
                )

    @initialize(org=orgs)
    def begin(self, org):
        self.buy(org, "first", 15)
        self.submit(org, "a", crashes=False)

    @rule(org=orgs, sale=keys, amount=st.sampled_from([5, 10]))
    def buy(self, org, sale, amount):
        with self.camp.transaction() as db:
            new = credits.change(db, self.members[org].org_id, amount, "Bought", sale)
        assert new == ((org, sale) not in self.bought)
        self.bought.add((org, sale))
        self.held[org] += amount * new

    @rule(org=orgs, key=keys, crashes=st.booleans())
    def submit(self, org, key, crashes):
        caller, order = self.members[org], Submission(config={}, files={}, price=10)

        def send():
            with self.camp.transaction() as db:
                id = idempotency.once(
                    db, caller, key, "job", lambda: records.add(db, caller, key, order, config())
                )
                if crashes:
                    raise CarlError("carl.test.crash", "Before the commit.", "Send it again.")
            if (org, key) not in self.jobs:
                self.jobs[org, key] = SimpleNamespace(id=id, org=org, live=True)
                self.held[org] -= 10
            assert id == self.jobs[org, key].id

        short = (org, key) not in self.jobs and self.held[org] < 10
        assert (refusal(send) == "carl.budget.insufficient_credits") == short

    @rule(which=st.integers(0, 5), ends=st.permutations(["completed", "cancel", "fail"]))
    def end(self, which, ends):
        """Of a cancel, a failure and a result that race, the first stands."""
        job = [*self.jobs.values()][which % len(self.jobs)]
        for how in ends:
            with self.camp.transaction() as db:
                if how == "cancel":
                    caller = self.members[job.org]
                    records.cancel(db, caller, records.find(db, caller, job.id))
                elif how == "fail":
                    records.fail(db, job.id, CarlError("carl.test.crash", "It broke."))
                else:
                    records.end(db, job.id, how)
            self.held[job.org] += 10 * (job.live and how != "completed")
            job.live = False

    @invariant()
    def each_balance_is_as_counted_and_as_its_history_says(self):
        with self.camp.transaction() as db:
            for name, member in self.members.items():
                changes = sum(each["amount"] for each in credits.history(db, member.org_id, 999))
                assert credits.balance(db, member.org_id) == changes == self.held[name] >= 0


def case_of(machine, count, steps):
    machine.TestCase.settings = examples(count, stateful_step_count=steps)
    return machine.TestCase


TestPaidCompute = case_of(PaidCompute, 20, 6)
TestAllowances = case_of(Allowances, 8, 10)
TestWalletCaps = case_of(WalletCaps, 6, 20)
TestCredits = case_of(Credits, 6, 12)


def test_a_price_with_more_places_than_a_bill_keeps_settles_within_the_limit():
    machine = PaidCompute()
    with machine.stack:
        machine.begin(Decimal(1))
        machine.rent(Decimal("0.3333333"), None, 0, 1, 1, stale=False)
        machine.the_record_is_between_the_bill_and_the_limit()


def test_an_allowance_that_covers_a_bill_twice_refuses_the_third():
    machine = Allowances()
    with machine.stack:
        id = machine.begin()
        machine.reserve_and_retry([(id, Decimal(1))], (id, 0))
        assert machine.left[id]["micro"] == 0
