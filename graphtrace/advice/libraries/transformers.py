"""transformers.Trainer."""

from graphtrace.advice.libraries.trouble import Trouble
from graphtrace.model.peak import Remedy, Trade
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


def setting_for(remedy: Remedy, files: set[str]) -> str:
    is_trainer = any(each.endswith(TRAINER) for each in files)
    is_model = any("/transformers/models/" in each for each in files)
    is_whole = remedy.count == len(remedy.peak_bytes_by_count)
    match remedy.kind:
        case Trade.CHECKPOINT if is_trainer and is_whole:
            return "TrainingArguments(gradient_checkpointing=True)"
        case Trade.CHECKPOINT if is_model and is_whole:
            return "model.gradient_checkpointing_enable()"
        case Trade.PRECISION if is_trainer:
            return "TrainingArguments(bf16=True)"
        case Trade.OPTIMIZER if is_trainer:
            name = "adafactor" if remedy.changes_results else "adamw_torch_fused"
            return f'TrainingArguments(optim="{name}")'
        case Trade.ATTENTION if is_model:
            return 'from_pretrained(..., attn_implementation="sdpa")'
    return ""
