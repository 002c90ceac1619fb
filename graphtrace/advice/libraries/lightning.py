"""lightning.Trainer, under either of its package names."""

from graphtrace.advice.libraries.trouble import Trouble
from graphtrace.model.peak import Remedy, Trade
from graphtrace.model.report import Shortage


def settings_for(trouble: Trouble) -> list[str]:
    if trouble.is_under("/loops/prediction_loop.py") and trouble.grows_through("_predictions"):
        return [
            "Trainer.predict() keeps every batch's result. Pass return_predictions=False, and "
            "write them out with a BasePredictionWriter."
        ]
    if trouble.verdict != Shortage.STEP:
        return []
    if trouble.is_under("/loops/evaluation_loop.py"):
        return ["Lower the batch size of the validation or test DataLoader."]
    if trouble.is_under("/loops/fit_loop.py"):
        return [
            "Halve the DataLoader's batch size and double Trainer's accumulate_grad_batches, or "
            'pass precision="bf16-mixed".'
        ]
    return []


def setting_for(remedy: Remedy, files: set[str]) -> str:
    is_lightning = any("lightning/" in each and "/strategies/" in each for each in files)
    return 'Trainer(precision="bf16-mixed")' * (is_lightning and remedy.kind == Trade.PRECISION)
