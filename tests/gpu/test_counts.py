"""What a routine step of ResNet-50, or of MinkUNet, asks of the busiest pretend GPU."""

import json

import pytest

from tests.launching import python

pytestmark = [pytest.mark.pretend, pytest.mark.timeout(280)]

PROGRAM = """
import json
from benchmarks.host_cost import by_hand, engine, model_and_batch

modes = {"eager": {}, **{name: {name: True} for name in ("cuda_graphs", "frozen", "sync_bn")}}
counts = {name: engine(8, **options) for name, options in modes.items()}
print(json.dumps(counts | {"plain": by_hand(*model_and_batch())}))
"""


def test_launches_copies_waits_and_traffic():
    output, status = python("-c", PROGRAM, CUDA_REHEARSAL_GPUS="8", CUDA_REHEARSAL_VALUES="0")
    assert status == 0, output
    eager, graphed, frozen, synced, plain = json.loads(output.splitlines()[-1]).values()
    assert [each["waits"] for each in (eager, graphed, frozen, synced)] == [1] * 4
    assert eager["launches"] <= 1.11 * plain["launches"]
    assert eager["copies"] <= 40
    assert eager["% early"] >= 80
    assert graphed["graphs"] == 2
    assert graphed["launches"] + graphed["copies"] + graphed["graphs"] <= 80
    assert frozen["MB sent"] <= 1 < 94 < eager["MB sent"]
    assert synced["launches"] <= 1400


SPARSE_PROGRAM = """
import json
from benchmarks.sparse_cost import counts, two_scans

print(json.dumps([counts(two_scans(), cuda_graphs=each) for each in (False, True)]))
"""


def test_launches_and_waits_of_minkunet_on_the_fused_kernels():
    output, status = python(
        "-c", SPARSE_PROGRAM, CUDA_REHEARSAL_GPUS="2", CUDA_REHEARSAL_VALUES="0"
    )
    assert status == 0, output
    eager, graphed = json.loads(output.splitlines()[-1])
    assert (eager["waits"], graphed["waits"], graphed["graphs"]) == (2, 2, 2)
    assert eager["launches"] <= 1200
    assert graphed["launches"] + graphed["copies"] + graphed["graphs"] <= 250
