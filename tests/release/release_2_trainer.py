"""The file that the second release's transformers Trainer left in a checkpoint.

The trainers take seconds to import, so that happens only when one is needed.
"""

import json

import torch
from release_2_cases import Place
from release_resumes import delivered
from release_stages import kept

STATE_FILE = "shardpipes_state.json"
_SAVED_AT = 4
# For each name, this has the pipe and the steps of its epoch in batches of 8.
PIPES = {
    "counted": (lambda place: place.shuffled("plain"), 8),
    "uncounted": (lambda place: place.shuffled("gzipped").filter(kept), 7),
}


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, ids):
        self.seen.append(ids.tolist())
        return {"loss": (self.weight * ids).mean()}


def _train(name, folder, output, checkpoint=None):
    from transformers import TrainingArguments

    from shardpipes.integrations.transformers import Trainer

    make, steps = PIPES[name]
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=8,
        save_steps=_SAVED_AT,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    rows = make(Place(folder, 0, 1)).map(lambda one: {"ids": one})
    Trainer(model := _Model(), arguments, train_dataset=rows).train(checkpoint)
    return model.seen


def resume(name, folder, output, saved):
    """The batches that follow the stored file. A new run makes the rest of its checkpoint."""
    _train(name, folder, output)
    checkpoint = output / f"checkpoint-{_SAVED_AT}"
    (checkpoint / STATE_FILE).write_text(json.dumps(saved))
    return delivered([_train(name, folder, output, str(checkpoint))])


def record(folder):
    records = {}
    for name in PIPES:
        output = folder / "trainer" / name
        rest = delivered([_train(name, folder, output)[_SAVED_AT:]])
        saved = json.loads((output / f"checkpoint-{_SAVED_AT}" / STATE_FILE).read_text())
        assert resume(name, folder, output, saved) == rest, name
        records[name] = {"file": saved, "rest": rest}
    return records
