"""Support for transformers' own `Trainer`, when it is given an `sp.DataLoader`."""

from shardpipes.torch_compat.hooks import TrainerHooks


class TransformersTrainerHooks(TrainerHooks):
    """Recognises that Trainer, which resumes in epoch 0 if the loader has no length."""

    def resumes_in_epoch_zero(self, module: str) -> bool:
        return module == "transformers.trainer"
