"""What loading and export must know of transformers and PEFT."""
