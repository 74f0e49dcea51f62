"""transformers' own `Trainer`, when it is given an `sp.DataLoader`."""

from shardpipes.torch_compat.hooks import TrainerHooks


class StockTrainerHooks(TrainerHooks):
    """The Trainer derives the epoch from the loader's length, and takes 0 if there is none."""

    def resumes_in_epoch_zero(self, module: str) -> bool:
        return module == "transformers.trainer"
