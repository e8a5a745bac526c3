"""One contract for every adapter. Its clauses are in hosting.py."""

from itertools import product

import pytest

from tests import hosting

QUICK = [("router", "a_call_is_one_step_of_its_agent"), ("router", "a_second_install_is_refused")]
CASES = [
    pytest.param(*each, marks=[] if each in QUICK else pytest.mark.slow)
    for each in product(hosting.HOSTS, hosting.CONTRACT)
]


@pytest.mark.parametrize(("host", "clause"), CASES)
def test_the_contract(host, clause):
    if host != "nemo":
        hosting.hold(host, clause)
        return
    done = hosting.with_nat("python", "-m", "tests.hosting", host, clause)
    assert done.returncode == 0, done.stderr[-4000:]
