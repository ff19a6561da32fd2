"""LoRA over a language model's frozen weights, as `rushlight finetune` does it."""
