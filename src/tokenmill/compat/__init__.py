"""Other projects' interfaces over our parts: their names, their bytes and their order of samples."""

# For each project whose preprocess_data.py is matched, the module that has `preprocess` and `conversion`.
PREPROCESS_SCRIPTS = {
    "megatron": "tokenmill.compat.megatron_preprocess",
    "mindspeed": "tokenmill.compat.mindspeed.preprocess",
}
