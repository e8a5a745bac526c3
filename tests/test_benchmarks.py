"""The benchmark's harness, on a tiny model. It makes no claim about speed."""

import pytest

from benchmarks.measure import measure_carl, measure_trl
from benchmarks.workloads import workloads


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo-short", "sft-plain", "dpo"])
def test_both_trainers_run_a_workload(tiny_model, name):
    workload = workloads()[name]
    for measured in (
        measure_carl(workload, 2, model=tiny_model()),
        measure_trl(workload, 2, micro_batch=4, model=tiny_model()),
    ):
        assert len(measured.steps) == 3
        assert measured.peak_bytes > 0
        assert (measured.completion_tokens is not None) == (workload.method == "grpo")
