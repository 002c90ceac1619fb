"""transformers.Trainer."""

from graphtrace.advice.libraries.trouble import Trouble
from graphtrace.model.report import Shortage

TRAINER = "/transformers/trainer.py"


def settings_for(trouble: Trouble) -> list[str]:
    if not trouble.is_under(TRAINER):
        return []
    if trouble.grows_through("all_preds", "all_labels", "all_inputs"):
        return [
            "Trainer keeps every batch's logits on the device until evaluation ends. Pass "
            "preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1) to keep less, "
            "or set eval_accumulation_steps=1 to move them to the CPU."
        ]
    if trouble.verdict == Shortage.MODEL:
        return ['In TrainingArguments, optim="adafactor" keeps far less state than AdamW.']
    if trouble.verdict != Shortage.STEP:
        return []
    if trouble.is_under(TRAINER, "evaluation_loop"):
        return ["In TrainingArguments, lower per_device_eval_batch_size."]
    return [
        "In TrainingArguments, halve per_device_train_batch_size and double "
        "gradient_accumulation_steps, or set gradient_checkpointing=True."
    ]
