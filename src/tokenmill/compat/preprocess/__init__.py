"""What Megatron's and MindSpeed-LLM's `preprocess_data.py` share: a `.bin`/`.idx` pair for each key."""
