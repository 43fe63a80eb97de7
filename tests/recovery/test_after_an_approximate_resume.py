"""An approximate resume may leave out some of its checkpoint, so a failure straight after it must not replace that."""

import pytest
from lab import Lab

SETUP = "model = mlp(); opt = torch.optim.SGD(model.parameters(), 0.1); data = torch.full((1 << 20,), {})"
CELL = "for step in range(6):\n    assert data[step] == 8\n    learn(model, opt, X[:8], Y[:8])"


def test_the_checkpoint_stays_as_it_was(tmp_path):
    path = Lab(tmp_path, SETUP.format(8)).train(CELL, stop_at=3).control.checkpoint.path
    before = path.read_bytes()
    with pytest.raises(AssertionError):
        (lab := Lab(tmp_path, SETUP.format(9))).train(CELL, resume=True)
    assert (lab.verdict, path.read_bytes() == before) == ("approximate", True)
